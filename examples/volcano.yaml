# Volcano places both pods or neither. See docs/queues.md.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: gang
spec:
  image: example.org/digits:1
  command: [python, digits.py]
  replicas: 2
  accelerator: {type: GPU, count: 1}
  scheduling: {gang: Volcano, queue: research}
