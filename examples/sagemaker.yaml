# A SageMaker script on two pods of two ranks, with one input channel.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: sagemaker
spec:
  image: example.org/mpi:1  # An MPI, mpi4py and sagemaker_mean.py
  command: [python, -m, mpi4py, sagemaker_mean.py]
  replicas: 2
  launcher: {type: SageMaker}
  hyperparameters:
    steps: 20
    learning-rate: 0.5
    sagemaker_mpi_enabled: true
    sagemaker_mpi_num_of_processes_per_host: 2
  volumes:
  - {name: train, configMap: {name: numbers}}
  volumeMounts:
  - {name: train, mountPath: /opt/ml/input/data/train}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: numbers
data:
  numbers: 1 2 3 4 5 6 7 8
