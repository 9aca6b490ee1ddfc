# torch_xla runs the script's _mp_fn on four CPU devices.
# On a TPU, drop processesPerReplica and add `accelerator: {type: TPU, model: v6e, topology: 4x4}`.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: xla
spec:
  image: example.org/xla:1  # PyTorch, torch_xla and train_xla.py
  command: [python, train_xla.py]
  launcher: {type: XLA, processesPerReplica: 4}
  hyperparameters: {steps: 20}
