# A cgroup for each node, under cgroup v1 or v2. The node sees it as its root.

CGROUP_VERSION=v1
[ "$(stat -fc %T /sys/fs/cgroup)" != cgroup2fs ] || CGROUP_VERSION=v2

# Prints "CONTROLLERS PATH" for each v1 hierarchy that this process is in.
v1_hierarchies() { awk -F: '$2 != "" {print $2, $3}' /proc/self/cgroup; }

enter_node_cgroup() {
  local controllers path child name
  name=$(namespace "$1")
  if [ $CGROUP_VERSION = v2 ]; then
    # Only a cgroup without processes can hand its controllers on, so the caller's own will not do.
    delegate_controllers || die "cannot enable controllers in /sys/fs/cgroup; in a container, move its processes to a child"
    join_cgroup "/sys/fs/cgroup/$name" "$STATE/$1.cgroups"
    return
  fi
  # Children of the caller's cgroups keep the node inside the caller's limits.
  while read -r controllers path; do
    child=/sys/fs/cgroup/${controllers#name=}${path%/}/$name
    if [ "$controllers" = cpuset ]; then
      mkdir -p "$child"
      cat "$child/../cpuset.cpus" >"$child/cpuset.cpus"
      cat "$child/../cpuset.mems" >"$child/cpuset.mems"
    fi
    join_cgroup "$child" "$STATE/$1.cgroups"
  done <<<"$(v1_hierarchies)"
}

# join_cgroup FOLDER [LIST]: moves this shell there, and notes the folder in the list.
join_cgroup() {
  echo "$1" >>"${2:-/dev/null}"
  mkdir -p "$1"
  echo $BASHPID >"$1/cgroup.procs"
}

delegate_controllers() { sed 's/[^ ]*/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control; }

# Inside a node. Its daemons get the greatest CPU weight, so that busy pods cannot starve them.
mount_node_cgroups() {
  local controllers controller folder
  if [ $CGROUP_VERSION = v2 ]; then
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir /sys/fs/cgroup/daemons
    # Delegation waits for vacate_node_cgroup.
    join_cgroup /sys/fs/cgroup/daemons
    await delegate_controllers
    echo 10000 >/sys/fs/cgroup/daemons/cpu.weight
    return
  fi
  mount -t tmpfs tmpfs /sys/fs/cgroup
  while read -r controllers _; do
    folder=/sys/fs/cgroup/${controllers#name=}
    mkdir "$folder"
    mount -t cgroup -o "${controllers/name=/none,name=}" cgroup "$folder"
    [[ $controllers != *,* ]] || for controller in ${controllers//,/ }; do ln -s "$folder" "/sys/fs/cgroup/$controller"; done
  done <<<"$(v1_hierarchies)"
  join_cgroup /sys/fs/cgroup/cpu/daemons
  echo 262144 >/sys/fs/cgroup/cpu/daemons/cpu.shares
}

# Outside a node, under v2: empties its root cgroup of the one process that the node cannot see.
vacate_node_cgroup() {
  [ $CGROUP_VERSION = v2 ] || return 0
  local daemons
  daemons=/sys/fs/cgroup/$(namespace "$1")/daemons
  await test -d "$daemons"
  host_pid "$1" >"$daemons/cgroup.procs"
}

# set_frozen NODE 1|0
set_frozen() {
  local folder states=(THAWED FROZEN)
  while read -r folder; do
    [ ! -e "$folder/cgroup.freeze" ] || echo "$2" >"$folder/cgroup.freeze"
    [ ! -e "$folder/freezer.state" ] || echo "${states[$2]}" >"$folder/freezer.state"
  done <"$STATE/$1.cgroups"
}

remove_node_cgroup() {
  [ -e "$STATE/$1.cgroups" ] || return 0
  local folder
  set_frozen "$1" 0 # Under v1 a frozen process cannot die.
  while read -r folder; do
    [ ! -d "$folder" ] || await find "$folder" -depth -type d -delete
  done <"$STATE/$1.cgroups"
}
