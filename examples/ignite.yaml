# Four ranks train with pytorch-ignite, and try each of its collectives.
# On GPUs, replace the launcher with `accelerator: {type: GPU, count: 2}`.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: ignite
spec:
  image: example.org/ignite:1  # PyTorch, pytorch-ignite and train_ignite.py
  command: [python, train_ignite.py]
  replicas: 2
  launcher: {processesPerReplica: 2}
