# One pod with four IPU cards. For a Pod system, add `vipu: {host: YOUR-VIPU-SERVER}` to the accelerator.
# It prints what the pod is given. To train, replace the image and the command.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: ipu
spec:
  image: busybox:1.37
  command:
  - sh
  - -c
  - >-
    echo "cache $POPLAR_EXECUTABLE_CACHE_DIR";
    echo "partition ${IPUOF_VIPU_API_PARTITION_ID:-none} at $IPUOF_VIPU_API_HOST:$IPUOF_VIPU_API_PORT"
  accelerator: {type: IPU, count: 4}
  launcher: {type: PerPod}  # Without it, a command that starts with python runs under poprun.
