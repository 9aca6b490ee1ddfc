# Four ranks, in two pods of two GPUs, train one classifier with PyTorch DDP. `make demo` runs this.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: digits
spec:
  image: example.org/digits:1  # PyTorch, scikit-learn and digits.py
  command: [python, digits.py]
  replicas: 2
  accelerator: {type: GPU, count: 2}
  hyperparameters: {epochs: 20, lr: 0.1}
