# An all-reduce over two pods of two ranks. muster writes the mpirun line.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: mpi
spec:
  image: example.org/mpi:1  # Open MPI, MPICH or Intel MPI; mpi4py and all_reduce.py. No sshd
  command: [python, -m, mpi4py, all_reduce.py]
  replicas: 2
  launcher: {type: MPI, processesPerReplica: 2}
  hyperparameters: {length: 100000}
