# For a namespace with `restricted` Pod Security, and a quota on requests and limits. See docs/security.md.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: restricted
spec:
  image: example.org/digits:1
  command: [python, digits.py]
  replicas: 2
  resources:
    limits: {cpu: 1, memory: 1Gi}
  volumes: [{name: tmp, emptyDir: {}}]
  volumeMounts: [{name: tmp, mountPath: /tmp}]
  podTemplate:
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
