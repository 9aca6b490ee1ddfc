# What jobs need in a namespace that denies all traffic by default. Add egress for your data and checkpoints.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: training-jobs
spec:
  podSelector:
    matchExpressions: [{key: muster.dev/job, operator: Exists}]
  policyTypes: [Ingress, Egress]
  ingress:
    # Any port, since NCCL, Gloo and MPI choose their own.
    - from:
        - podSelector:
            matchExpressions: [{key: muster.dev/job, operator: Exists}]
    # Without this rule jobs still run, but may meet later, and status learns of a restart in place only when the pods end.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: muster-system}
          podSelector:
            matchLabels: {app.kubernetes.io/name: muster}
      ports: [{port: 29391}]
  egress:
    - to:
        - podSelector:
            matchExpressions: [{key: muster.dev/job, operator: Exists}]
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
