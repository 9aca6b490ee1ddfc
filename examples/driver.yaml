# Your own mpirun line, as in an MPIJob's launcher. It runs once, in replica 0, and finds the hosts by itself.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: driver
spec:
  image: example.org/mpi:1  # Open MPI, MPICH or Intel MPI; mpi4py and all_reduce.py. No sshd
  command: [mpirun, -np, $(MUSTER_PROCESSES), python, -m, mpi4py, all_reduce.py]
  replicas: 2
  launcher: {processesPerReplica: 2}
