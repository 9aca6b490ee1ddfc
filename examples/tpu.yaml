# Two TPU v6e slices of eight chips. That makes four pods, and each slice gets a node pool of its own.
# It prints what each host is given. To train, replace the image and the command.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: tpu
spec:
  image: busybox:1.37
  command:
  - sh
  - -c
  - >-
    echo "slice $MEGASCALE_SLICE_ID of $MEGASCALE_NUM_SLICES, a $TPU_ACCELERATOR_TYPE,
    worker $TPU_WORKER_ID of $TPU_WORKER_HOSTNAMES, led by $MEGASCALE_COORDINATOR_ADDRESS"
  accelerator: {type: TPU, model: v6e, topology: 2x4, slices: 2}
