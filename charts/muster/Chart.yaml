apiVersion: v2
name: muster
description: A Kubernetes operator for distributed training on GPUs, TPUs, NPUs and IPUs
type: application
version: 0.3.0
appVersion: 0.3.0
# The CRD's rules use CEL's sets library. The -0 admits versions such as 1.30.4-gke.100.
kubeVersion: ">=1.30.0-0"
keywords: [training, pytorch, mpi, gpu, tpu]
annotations:
  artifacthub.io/license: Apache-2.0
