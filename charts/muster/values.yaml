image:
  repository: muster
  # Default: the chart's appVersion.
  tag: ""
  # sha256:...; wins over the tag.
  digest: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# Every training pod copies the agent out of this image.
agent:
  # Default: the operator's image and pull policy.
  image: ""
  pullPolicy: ""
  # Names of Secrets that exist in each namespace that runs jobs.
  pullSecrets: []

# The gang scheduler for jobs that name none: None, Volcano, Coscheduling or KAI.
gang: None

# Site defaults for each accelerator type: CPU, GPU, TPU, NPU or IPU. For example:
#   GPU:
#     modelLabel: cloud.google.com/gke-accelerator
#     podTemplate: {spec: {runtimeClassName: nvidia}}
accelerators: {}

# When a node gets a taint with one of these keys, the ranks of its jobs save and its pods are replaced.
departureTaints:
  - karpenter.sh/disrupted
  - ToBeDeletedByClusterAutoscaler
  - cloud.google.com/impending-node-termination
  - aws-node-termination-handler/spot-itn

# Serve only these namespaces, with a Role in each instead of a ClusterRole. Default: all.
watchNamespaces: []

crd:
  # The CRDs are updated by upgrades and kept on uninstall.
  install: true

rbac:
  create: true
  # Let the built-in admin, edit and view roles cover TrainingJobs. These are ClusterRoles.
  aggregate: true
  # With watchNamespaces, also grant the cluster-wide reads: Nodes for departureTaints, and for Kueue's jobs
  # ResourceFlavors, WorkloadPriorityClasses and PriorityClasses.
  clusterReads: false

serviceAccount:
  create: true
  # Default: the Deployment's name.
  name: ""
  annotations: {}

# One replica leads, and the others stand by.
replicas: 1

log:
  # text or json
  format: text
  # A RUST_LOG filter.
  level: info

metrics:
  # Also serves /healthz and /readyz.
  port: 8080
  serviceMonitor:
    enabled: false
    interval: 30s
    labels: {}

resources:
  requests: {cpu: 50m, memory: 64Mi}
  limits: {memory: 512Mi}

podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []

# The image names its own non-root user, so a platform that assigns one is free to.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
