# Two pods of four NVIDIA GPUs, with a process on each GPU.
# It prints what each process is given. To train, replace the image and the command.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: gpu
spec:
  image: busybox:1.37
  command: [sh, -c, 'echo "process $RANK of $WORLD_SIZE on GPU $LOCAL_RANK of pod $NODE_RANK"']
  replicas: 2
  accelerator: {type: GPU, count: 4}
  launcher: {type: PerDevice}  # A command that starts with python needs no launcher.
