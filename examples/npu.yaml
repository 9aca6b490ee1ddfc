# Two servers of eight Ascend 910B NPUs, with a process on each NPU and a rank table.
# It prints what each process is given. To train, replace the image and the command.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: npu
spec:
  image: busybox:1.37
  command:
  - sh
  - -c
  - |
    echo "process $RANK_ID of $RANK_SIZE on NPU $ASCEND_DEVICE_ID"
    if [ "$LOCAL_RANK" = 0 ]; then echo "table $(cat "$RANK_TABLE_FILE")"; fi
  replicas: 2
  accelerator: {type: NPU, model: Ascend910B, count: 8, rankTable: true}
  launcher: {type: PerDevice}  # A command that starts with python needs no launcher.
