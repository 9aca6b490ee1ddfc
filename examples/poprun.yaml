# 16 IPUs of a Pod system hold 8 copies of a model, driven by 4 instances in 2 pods. muster writes the poprun line.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: poprun
spec:
  image: example.org/poplar:1  # The Poplar SDK, mpi4py and all_reduce.py
  command: [python, all_reduce.py]
  replicas: 2
  accelerator:
    type: IPU
    count: 8
    vipu: {host: vipu.example.org, partition: sweep}
  launcher:
    type: Poprun
    processesPerReplica: 2
    ipusPerModelReplica: 2
    args: [--update-partition, "no"]
