# digits.yaml, started by mpirun. Each rank also gets PyTorch's variables, so the script is the same.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: mpi-ddp
spec:
  image: example.org/digits:1  # PyTorch, scikit-learn, an MPI and digits.py
  command: [python, digits.py]
  replicas: 2
  accelerator: {type: GPU, count: 2}
  launcher: {type: MPI}
  hyperparameters: {epochs: 5, lr: 0.1}
