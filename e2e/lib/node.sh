# A node: containerd, the kubelet and kube-proxy, with a view of the machine that is its own.

NODE_CPUS=96

run_node() {
  local node=$1 folder=$STATE/node$1 archive
  mkdir -p "$folder"/{cni,containerd,kubelet,log} /var/lib/{kubelet,cni}
  cd "$folder" || exit
  hostname "node$node"
  mount_node_filesystems
  configure_node "$node"
  containerd --config containerd.toml >"$STATE/logs/node$node-containerd.log" 2>&1 &
  await test -e "$STATE/images/packed"
  await ctr version
  for archive in "$STATE"/images/*.tar; do ctr --namespace k8s.io images import "$archive"; done
  await kubectl get --raw /readyz
  kubelet --config kubelet.yaml --kubeconfig "$STATE/system.kubeconfig" --node-ip "$(address "$node")" \
    >"$STATE/logs/node$node-kubelet.log" 2>&1 &
  await kubectl get node "node$node"
  kube-proxy --kubeconfig "$STATE/system.kubeconfig" --proxy-mode nftables --cluster-cidr "$(all_pod_subnets)" \
    --conntrack-max-per-core 0 --oom-score-adj 0 >"$STATE/logs/node$node-proxy.log" 2>&1 &
  wait
}

mount_node_filesystems() {
  mount --make-rshared /
  # containerd syncs at every step of a pod's start, which costs nothing in memory.
  for path in /run /var/lib/cni containerd; do mount -t tmpfs tmpfs $path; done
  mount --bind kubelet /var/lib/kubelet
  mount --bind log /var/log
  mount -t sysfs sysfs /sys
  mount_node_cgroups
  shield_kernel_settings
  simulate_cpus
}

# The kubelet would set these for the whole machine; let it find them already set.
shield_kernel_settings() {
  local setting file
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    [ ! -e "/proc/sys/${setting%=*}" ] || mount --bind "$file" "/proc/sys/${setting%=*}"
  done
}

# Makes the kubelet count a training node's cores, so that real requests fit. Pods see the machine's own.
simulate_cpus() {
  local system=/sys/devices/system cpu online last=$((NODE_CPUS - 1))
  online=$(<$system/cpu/online) # The kubelet hands these to a cpuset, so they must be real.
  [ ! -d $system/node ] || mount -t tmpfs tmpfs $system/node
  mount -t tmpfs tmpfs $system/cpu
  seq -f "$system/cpu/cpu%g/topology" 0 $last | xargs mkdir -p
  for cpu in $(seq 0 $last); do
    echo "$cpu" >"$system/cpu/cpu$cpu/topology/core_id"
    echo 0 >"$system/cpu/cpu$cpu/topology/physical_package_id"
  done
  echo "$online" | tee $system/cpu/{online,possible,present} >/dev/null
}

configure_node() {
  cat >cni/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": {"type": "host-local",
  "subnet": "$(pod_subnet "$1")", "routes": [{"dst": "$(by_family 0.0.0.0/0 ::/0)"}]}}]}
END
  cat >containerd.toml <<END
version = 2
root = "$PWD/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "e2e/static:1"
restrict_oom_score_adj = true
disable_apparmor = true
disable_hugetlb_controller = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "$PWD/cni" }
END
  : >resolv.conf
  cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: cgroupfs
failSwapOn: false
oomScoreAdj: 0
maxPods: 250
resolvConf: $PWD/resolv.conf
clusterDNS: ["$(address 0)"]
clusterDomain: $DOMAIN
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: "0%", imagefs.available: "0%"}
END
}

in_node() {
  local node=$1
  shift
  nsenter --mount --net --target "$(host_pid "$node")" "$@"
}

# Ready, no longer tainted, and with Services in place.
node_is_usable() {
  k get node "node$1" -o json |
    jq -e '.spec.taints == null and any(.status.conditions[]; .type == "Ready" and .status == "True")' &&
    in_node "$1" nft list map "$(by_family ip ip6)" kube-proxy service-ips | grep default/kubernetes
}
