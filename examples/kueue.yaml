# The job waits, with no pods, until Kueue admits it from the LocalQueue `research`. See docs/queues.md.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: queued
  labels:
    kueue.x-k8s.io/queue-name: research
spec:
  image: example.org/digits:1
  command: [python, digits.py]
  replicas: 2
  accelerator: {type: GPU, count: 1}
  resources:
    requests: {cpu: 0.5, memory: 1Gi}
