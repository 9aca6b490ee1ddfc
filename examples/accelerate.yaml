# Four ranks under `accelerate launch`. Plain `python train_accelerate.py` does the same with no flags.
# On GPUs, replace the launcher with `accelerator: {type: GPU, count: 2}`.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: accelerate
spec:
  image: example.org/accelerate:1  # PyTorch, accelerate and train_accelerate.py
  command:
  - accelerate
  - launch
  - --multi_gpu
  - --num_machines=$(MUSTER_REPLICAS)
  - --machine_rank=$(NODE_RANK)
  - --num_processes=$(MUSTER_PROCESSES)
  - --main_process_ip=$(MASTER_ADDR)
  - --main_process_port=$(MASTER_PORT)
  - train_accelerate.py
  replicas: 2
  launcher: {processesPerReplica: 2}
