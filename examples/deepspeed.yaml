# Four ranks under DeepSpeed's launcher, with no ssh and no pdsh.
# On GPUs, replace the launcher with `accelerator: {type: GPU, count: 2}`.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: deepspeed
spec:
  image: example.org/deepspeed:1  # PyTorch, DeepSpeed and train_deepspeed.py
  command:
  - deepspeed
  - --no_ssh
  - --hostfile=$(MUSTER_HOSTFILE)
  - --node_rank=$(NODE_RANK)
  - --master_addr=$(MASTER_ADDR)
  - --master_port=$(MASTER_PORT)
  - train_deepspeed.py
  replicas: 2
  launcher: {processesPerReplica: 2}
