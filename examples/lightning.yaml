# Four ranks train with a Lightning Trainer that is told nothing of devices or nodes.
# On GPUs, replace the launcher with `accelerator: {type: GPU, count: 2}`.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: lightning
spec:
  image: example.org/lightning:1  # PyTorch, Lightning and train_lightning.py
  command: [python, train_lightning.py]
  replicas: 2
  launcher: {processesPerReplica: 2}
