# etcd, the API server, the controller manager, the scheduler and CoreDNS.

configure_control_plane() (
  cd "$STATE" || exit
  umask 077
  openssl ecparam -name prime256v1 -genkey -noout -out service-accounts.key
  # Kubernetes' own parts are the user "system", which keeps them out of the audit log.
  for user in admin system; do
    token=$(openssl rand -hex 16)
    echo "$token,$user,$user,system:masters" >>tokens.csv
    cat >$user.kubeconfig <<END
apiVersion: v1
kind: Config
clusters: [{name: e2e, cluster: {server: "$(api_server_url)", certificate-authority: "$STATE/certs/apiserver.crt"}}]
users: [{name: $user, user: {token: "$token"}}]
contexts: [{name: e2e, context: {cluster: e2e, user: $user}}]
current-context: e2e
END
  done
  cat >audit.yaml <<END
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
- {level: None, users: [system, "system:apiserver"]}
- {level: Metadata, verbs: [create, update, patch, delete, deletecollection]}
- {level: Metadata, verbs: [list, watch], userGroups: ["system:serviceaccounts"]}
END
  write_corefile 30
  : >controller-manager.flags
)

write_corefile() {
  cat >"$STATE/Corefile" <<END
.:53 {
  bind $(address 0)
  ready 127.0.0.1:8181
  kubernetes $DOMAIN in-addr.arpa ip6.arpa {
    kubeconfig $STATE/system.kubeconfig e2e
    pods insecure
    ttl 30
  }
  $([ "$1" = 0 ] || echo "cache $1")
}
END
}

# supervise NAME COMMAND...: keeps it running, with any further arguments from NAME.flags.
supervise() {
  local name=$1 flags=()
  shift
  while true; do
    [ ! -e "$name.flags" ] || mapfile -t flags <"$name.flags"
    "$@" "${flags[@]}" >>"logs/$name.log" 2>&1 &
    echo $! >"$name.pid"
    wait $! || sleep 1
  done
}

run_control_plane() {
  cd "$STATE" || exit
  mkdir etcd
  mount -t tmpfs tmpfs etcd
  supervise etcd etcd --data-dir etcd/data --unsafe-no-fsync --quota-backend-bytes 8000000000 --log-level warn &
  supervise api-server kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certs \
    --advertise-address "$(address 0)" --service-cluster-ip-range "$(service_subnet)" \
    --service-account-issuer https://kubernetes.default.svc \
    --service-account-key-file service-accounts.key --service-account-signing-key-file service-accounts.key \
    --token-auth-file tokens.csv --authorization-mode RBAC --allow-privileged \
    --enable-admission-plugins OwnerReferencesPermissionEnforcement \
    --audit-policy-file audit.yaml --audit-log-path audit.jsonl --audit-log-maxsize 10000 \
    --kubelet-preferred-address-types InternalIP &
  await kubectl get --raw /readyz
  supervise controller-manager kube-controller-manager --kubeconfig system.kubeconfig --leader-elect=false \
    --secure-port 0 --service-account-private-key-file service-accounts.key --root-ca-file certs/apiserver.crt &
  supervise scheduler kube-scheduler --kubeconfig system.kubeconfig --leader-elect=false --secure-port 0 &
  supervise coredns coredns -conf Corefile &
  wait
}

restart_component() {
  local pid
  pid=$(<"$STATE/$1.pid")
  nsenter "--pid=/proc/$(host_pid 0)/ns/pid_for_children" busybox kill -KILL "$pid"
  await grep -qvx "$pid" "$STATE/$1.pid"
}

restart_api_server() {
  restart_component api-server
  await k get --raw /readyz
}

dns_cache() {
  [[ $1 =~ ^[0-9]+$ ]] || die "give the cache time in seconds"
  write_corefile "$1"
  restart_component coredns
  await "${ENTER[@]}" busybox wget -Y off -qO- http://127.0.0.1:8181/ready
}

controller_limits() {
  case $1 in
    raised) printf '%s\n' --kube-api-qps=5000 --kube-api-burst=10000 --concurrent-job-syncs=32 ;;
    stock) ;;
    *) die "the limits are raised or stock" ;;
  esac >"$STATE/controller-manager.flags"
  restart_component controller-manager
  # It is at work again once it has replaced this.
  k delete configmap kube-root-ca.crt --namespace kube-public --ignore-not-found --wait=false >/dev/null
  await k get configmap kube-root-ca.crt --namespace kube-public
}

listings() {
  jq -r --arg user "$1" 'select(.user.username == $user and (.verb | IN("list", "watch"))) | .requestURI' "$STATE/audit.jsonl"
}

writes() {
  jq -c --arg user "$1" 'select(.user.username == $user and (.verb | IN("list", "watch") | not))
    | {time: .stageTimestamp, verb, code: .responseStatus.code}
    + (.objectRef // {} | {namespace, resource, subresource, name})' "$STATE/audit.jsonl"
}
