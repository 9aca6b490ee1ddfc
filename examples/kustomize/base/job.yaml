apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: classifier
spec:
  image: example.org/digits:1
  command: [python, digits.py]
  replicas: 2
  accelerator: {type: GPU, count: 2}
  hyperparameters: {epochs: 20, lr: 0.1}
  updatePolicy: Rerun               # a commit that changes what runs starts a new run
  podTTLSecondsAfterFinished: 3600  # the job stays, so a sync does not run it again
