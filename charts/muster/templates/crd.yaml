{{- if .Values.crd.install }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: trainingjobs.muster.dev
spec:
  group: muster.dev
  names:
    kind: TrainingJob
    plural: trainingjobs
    shortNames:
    - tj
    singular: trainingjob
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.phase
      name: Phase
      type: string
    - jsonPath: .status.ready
      name: Ready
      type: string
    - jsonPath: .status.accelerator
      name: Accelerator
      type: string
    - jsonPath: .status.restarts
      name: Restarts
      type: integer
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.training.progress
      name: Progress
      type: string
    - jsonPath: .status.training.eta
      name: ETA
      type: string
    - jsonPath: .status.training.loss
      name: Loss
      type: string
    - jsonPath: .status.message
      name: Message
      priority: 1
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A gang of pods that train one model together.
        properties:
          spec:
            description: What to run, on what, and what to do when it breaks.
            properties:
              accelerator:
                description: "The devices of each replica. Default: none, the CPU."
                properties:
                  count:
                    description: "Devices per replica. Default: 1; on a TPU, 4 chips or the whole of a smaller slice."
                    maximum: 1024
                    minimum: 1
                    type: integer
                  deviceClassName:
                    description: >-
                      Asks for the devices through Dynamic Resource Allocation instead of a device
                      plugin.
                    maxLength: 253
                    minLength: 1
                    type: string
                  model:
                    description: "GPU: the value of the vendor's product label on the node. TPU, required: v4, v5e, v5p, v6e or tpu7x. Huawei NPU: Ascend910 (the default), Ascend910B, Ascend910C, Ascend310 or Ascend310P."
                    maxLength: 63
                    minLength: 1
                    type: string
                  rankTable:
                    description: "Huawei NPU: writes `hccl.json` and names it in RANK_TABLE_FILE. Default: false."
                    type: boolean
                  resourceName:
                    description: >-
                      Replaces the device plugin's resource, as for MIG, virtual NPUs or another
                      vendor.
                    maxLength: 317
                    minLength: 1
                    type: string
                  slices:
                    description: "TPU: the number of slices. Default: 1."
                    maximum: 10000
                    minimum: 1
                    type: integer
                  topology:
                    description: "TPU, required: the shape of one slice, such as 4x4 or 2x2x4."
                    maxLength: 32
                    minLength: 1
                    type: string
                  type:
                    description: CPU (the default), GPU, TPU, NPU or IPU.
                    enum:
                    - CPU
                    - GPU
                    - TPU
                    - NPU
                    - IPU
                    - cpu
                    - gpu
                    - tpu
                    - npu
                    - ipu
                    type: string
                  vendor:
                    description: "GPU: NVIDIA (the default), AMD or Intel. NPU: Huawei (the default), AWS or Intel."
                    enum:
                    - NVIDIA
                    - AMD
                    - Intel
                    - Huawei
                    - AWS
                    - nvidia
                    - amd
                    - intel
                    - huawei
                    - aws
                    type: string
                  vipu:
                    description: "IPU: the V-IPU server of a Pod system. No device is then requested unless `resourceName` is set."
                    properties:
                      host:
                        description: The server's name or address.
                        maxLength: 253
                        minLength: 1
                        type: string
                      partition:
                        description: "The partition to use. Default: a name unique to the job."
                        maxLength: 253
                        minLength: 1
                        type: string
                      port:
                        description: "The server's port. Default: 8090."
                        maximum: 65535
                        minimum: 1
                        type: integer
                    required:
                    - host
                    type: object
                type: object
                x-kubernetes-validations:
                - fieldPath: .count
                  message: "this is only for type GPU or TPU or NPU or IPU: remove it or change the type"
                  rule: "!has(self.count) || has(self.type) && self.type in [\"GPU\", \"gpu\", \"TPU\", \"tpu\", \"NPU\", \"npu\", \"IPU\", \"ipu\"]"
                - fieldPath: .resourceName
                  message: "this is only for type GPU or TPU or NPU or IPU: remove it or change the type"
                  rule: "!has(self.resourceName) || has(self.type) && self.type in [\"GPU\", \"gpu\", \"TPU\", \"tpu\", \"NPU\", \"npu\", \"IPU\", \"ipu\"]"
                - fieldPath: .deviceClassName
                  message: "this is only for type GPU or TPU or NPU or IPU: remove it or change the type"
                  rule: "!has(self.deviceClassName) || has(self.type) && self.type in [\"GPU\", \"gpu\", \"TPU\", \"tpu\", \"NPU\", \"npu\", \"IPU\", \"ipu\"]"
                - fieldPath: .vendor
                  message: "this is only for type GPU or NPU: remove it or change the type"
                  rule: "!has(self.vendor) || has(self.type) && self.type in [\"GPU\", \"gpu\", \"NPU\", \"npu\"]"
                - fieldPath: .model
                  message: "this is only for type GPU or TPU or NPU: remove it or change the type"
                  rule: "!has(self.model) || has(self.type) && self.type in [\"GPU\", \"gpu\", \"TPU\", \"tpu\", \"NPU\", \"npu\"]"
                - fieldPath: .topology
                  message: "this is only for type TPU: remove it or change the type"
                  rule: "!has(self.topology) || has(self.type) && self.type in [\"TPU\", \"tpu\"]"
                - fieldPath: .slices
                  message: "this is only for type TPU: remove it or change the type"
                  rule: "!has(self.slices) || has(self.type) && self.type in [\"TPU\", \"tpu\"]"
                - fieldPath: .rankTable
                  message: "this is only for type NPU: remove it or change the type"
                  rule: "!has(self.rankTable) || has(self.type) && self.type in [\"NPU\", \"npu\"]"
                - fieldPath: .vipu
                  message: "this is only for type IPU: remove it or change the type"
                  rule: "!has(self.vipu) || has(self.type) && self.type in [\"IPU\", \"ipu\"]"
                - fieldPath: .deviceClassName
                  message: "devices come from a device plugin or from a claim: remove this or resourceName"
                  rule: "!(has(self.resourceName) && has(self.deviceClassName))"
                - fieldPath: .model
                  message: "a TPU needs a model: set it to v4, v5e, v5p, v6e or tpu7x"
                  rule: has(self.model) || !(has(self.type) && self.type in ["TPU", "tpu"])
                - fieldPath: .topology
                  message: "a TPU needs a topology: set it to a shape such as 4x4"
                  rule: has(self.topology) || !(has(self.type) && self.type in ["TPU", "tpu"])
              activeDeadlineSeconds:
                description: >-
                  Fails the run after this long, not counting time suspended or queued. Editable
                  at any time.
                maximum: 2000000000
                minimum: 1
                type: integer
              args:
                description: >-
                  Words after the command and before the hyperparameters. `$(NAME)` expands per
                  process.
                items:
                  type: string
                maxItems: 1000
                type: array
              checkpoints:
                description: "How a restarted program goes on where it was. Default: by itself with Transformers and Lightning. Editable, for pods made afterwards."
                properties:
                  auto:
                    description: "Whether the `Trainer` of Transformers or Lightning saves on a planned stop, and resumes on a restart. Default: true."
                    type: boolean
                  pattern:
                    description: >-
                      The checkpoints of any other program, with `*` for what varies. Each start
                      takes the match with the highest number, or else the newest, as MUSTER_CHECKPOINT. It
                      turns `auto`'s resuming off.
                    maxLength: 1024
                    minLength: 1
                    type: string
                  resumeArgs:
                    description: >-
                      Words to go after the other arguments when `pattern` has a match, such as
                      `$(MUSTER_CHECKPOINT)`.
                    items:
                      maxLength: 1024
                      type: string
                    maxItems: 32
                    type: array
                type: object
              code:
                description: >-
                  A folder that each pod unpacks into /muster/code. `muster submit --code` fills
                  this in.
                properties:
                  secrets:
                    description: >-
                      The Secrets that hold the archive's parts, in order, each under the key
                      `archive`.
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 4
                    minItems: 1
                    type: array
                  sha256:
                    description: The archive's SHA-256, in hexadecimal. A pod unpacks no other bytes.
                    maxLength: 64
                    minLength: 64
                    type: string
                required:
                - secrets
                - sha256
                type: object
              command:
                description: "The program and its first arguments, as in a container. `$(NAME)` expands per process, so `$(RANK)` and `$(LOCAL_RANK)` work. Default: the image's entry point, run once per pod without the agent."
                items:
                  type: string
                maxItems: 1000
                type: array
              derivedHyperparameters:
                description: >-
                  Hyperparameters computed in order from earlier ones and from the size of the
                  job.
                items:
                  description: A hyperparameter computed from others.
                  properties:
                    expression:
                      description: >-
                        A Jinja expression. It sees earlier hyperparameters, with `-` read as `_`, and
                        `job`, `run`, `replicas`, `devices` and `processes`.
                      maxLength: 2048
                      minLength: 1
                      type: string
                    name:
                      description: The key to add.
                      maxLength: 256
                      minLength: 1
                      type: string
                  required:
                  - expression
                  - name
                  type: object
                maxItems: 100
                type: array
              elastic:
                description: "Lets the number of pods change within a run. Default: it stays `replicas`. Editable at any time."
                properties:
                  growAfterSeconds:
                    description: "How long the ranks run before more pods may interrupt them. Default: 300."
                    maximum: 2000000000
                    minimum: 0
                    type: integer
                  maxReplicas:
                    description: "The size wanted. Default: `replicas`."
                    maximum: 10000
                    minimum: 1
                    type: integer
                  minReplicas:
                    description: "The least size that may run. Default: `maxReplicas`."
                    maximum: 10000
                    minimum: 1
                    type: integer
                  shrinkAfterSeconds:
                    description: "How long pods may stay unscheduled before the gang starts or goes on without them. Default: 30."
                    maximum: 2000000000
                    minimum: 0
                    type: integer
                  sizes:
                    description: "The allowed sizes, such as [2, 4, 8]. Default: all from `minReplicas` to `maxReplicas`."
                    items:
                      maximum: 10000
                      minimum: 1
                      type: integer
                    maxItems: 1000
                    type: array
                type: object
                x-kubernetes-validations:
                - fieldPath: .minReplicas
                  message: "is more than maxReplicas: lower it"
                  rule: "!has(self.minReplicas) || !has(self.maxReplicas) || self.minReplicas <= self.maxReplicas"
              env:
                description: >-
                  Variables, as in a container. They win over muster's own, and `$(NAME)` expands
                  per process. RANK, LOCAL_RANK, WORLD_SIZE, NODE_RANK and MASTER_ADDR are refused.
                items:
                  description: EnvVar represents an environment variable present in a Container.
                  properties:
                    name:
                      description: >-
                        Name of the environment variable. May consist of any printable ASCII characters
                        except '='.
                      type: string
                    value:
                      description: "Variable references $(VAR_NAME) are expanded using the previously defined environment variables in the container and any service environment variables. If a variable cannot be resolved, the reference in the input string will be unchanged. Double $$ are reduced to a single $, which allows for escaping the $(VAR_NAME) syntax: i.e. \"$$(VAR_NAME)\" will produce the string literal \"$(VAR_NAME)\". Escaped references will never be expanded, regardless of whether the variable exists or not. Defaults to \"\"."
                      type: string
                    valueFrom:
                      description: >-
                        Source for the environment variable's value. Cannot be used if value is not
                        empty.
                      properties:
                        configMapKeyRef:
                          description: Selects a key of a ConfigMap.
                          properties:
                            key:
                              description: >-
                                The key to select from the ConfigMap's Data field. Keys in the BinaryData field
                                are not currently propagated to container env vars.
                              type: string
                            name:
                              description: "Name of the referent. This field is effectively required, but due to backwards compatibility is allowed to be empty. Instances of this type with an empty value here are almost certainly wrong. More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names"
                              type: string
                            optional:
                              description: Specify whether the ConfigMap or its key must be defined
                              type: boolean
                          required:
                          - key
                          - name
                          type: object
                        fieldRef:
                          description: "Selects a field of the pod: supports metadata.name, metadata.namespace, `metadata.labels['<KEY>']`, `metadata.annotations['<KEY>']`, spec.nodeName, spec.serviceAccountName, status.hostIP, status.podIP, status.podIPs."
                          properties:
                            apiVersion:
                              description: Version of the schema the FieldPath is written in terms of, defaults to "v1".
                              type: string
                            fieldPath:
                              description: Path of the field to select in the specified API version.
                              type: string
                          required:
                          - fieldPath
                          type: object
                        fileKeyRef:
                          description: >-
                            FileKeyRef selects a key of the env file. Requires the EnvFiles feature gate to
                            be enabled.
                          properties:
                            key:
                              description: >-
                                The key within the env file. An invalid key will prevent the pod from starting.
                                The keys defined within a source may consist of any printable ASCII characters
                                except '='. During Alpha stage of the EnvFiles feature gate, the key size is
                                limited to 128 characters.
                              type: string
                            optional:
                              description: >-
                                Specify whether the file or its key must be defined. If the file or key does
                                not exist, then the env var is not published. If optional is set to true and the
                                specified key does not exist, the environment variable will not be set in the Pod's
                                containers. If optional is set to false and the specified key does not exist, an
                                error will be returned during Pod creation.
                              type: boolean
                            path:
                              description: >-
                                The path within the volume from which to select the file. Must be relative and
                                may not contain the '..' path or start with '..'.
                              type: string
                            volumeName:
                              description: The name of the volume mount containing the env file.
                              type: string
                          required:
                          - key
                          - path
                          - volumeName
                          type: object
                        resourceFieldRef:
                          description: "Selects a resource of the container: only resources limits and requests (limits.cpu, limits.memory, limits.ephemeral-storage, requests.cpu, requests.memory and requests.ephemeral-storage) are currently supported."
                          properties:
                            containerName:
                              description: "Container name: required for volumes, optional for env vars"
                              type: string
                            divisor:
                              description: Specifies the output format of the exposed resources, defaults to "1"
                              x-kubernetes-int-or-string: true
                            resource:
                              description: "Required: resource to select"
                              type: string
                          required:
                          - resource
                          type: object
                        secretKeyRef:
                          description: Selects a key of a secret in the pod's namespace
                          properties:
                            key:
                              description: The key of the secret to select from. Must be a valid secret key.
                              type: string
                            name:
                              description: "Name of the referent. This field is effectively required, but due to backwards compatibility is allowed to be empty. Instances of this type with an empty value here are almost certainly wrong. More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names"
                              type: string
                            optional:
                              description: Specify whether the Secret or its key must be defined
                              type: boolean
                          required:
                          - key
                          - name
                          type: object
                      type: object
                  required:
                  - name
                  type: object
                  x-kubernetes-validations:
                  - fieldPath: .name
                    message: "muster sets this variable for each rank: remove it"
                    rule: "!(self.name in [\"RANK\", \"LOCAL_RANK\", \"WORLD_SIZE\", \"NODE_RANK\", \"MASTER_ADDR\"])"
                maxItems: 1000
                type: array
              envFrom:
                description: ConfigMaps and Secrets to take variables from, as in a container.
                items:
                  description: EnvFromSource represents the source of a set of ConfigMaps or Secrets
                  properties:
                    configMapRef:
                      description: The ConfigMap to select from
                      properties:
                        name:
                          description: "Name of the referent. This field is effectively required, but due to backwards compatibility is allowed to be empty. Instances of this type with an empty value here are almost certainly wrong. More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names"
                          type: string
                        optional:
                          description: Specify whether the ConfigMap must be defined
                          type: boolean
                      required:
                      - name
                      type: object
                    prefix:
                      description: >-
                        Optional text to prepend to the name of each environment variable. May consist
                        of any printable ASCII characters except '='.
                      type: string
                    secretRef:
                      description: The Secret to select from
                      properties:
                        name:
                          description: "Name of the referent. This field is effectively required, but due to backwards compatibility is allowed to be empty. Instances of this type with an empty value here are almost certainly wrong. More info: https://kubernetes.io/docs/concepts/overview/working-with-objects/names/#names"
                          type: string
                        optional:
                          description: Specify whether the Secret must be defined
                          type: boolean
                      required:
                      - name
                      type: object
                  type: object
                maxItems: 100
                type: array
              failurePolicy:
                description: When to restart and when to give up. Editable at any time.
                properties:
                  fatalExitCodes:
                    description: Exit codes that fail the job at once, if the first failure has one.
                    items:
                      format: int32
                      maximum: 255
                      minimum: 1
                      type: integer
                    maxItems: 255
                    type: array
                  freeExitCodes:
                    description: Exit codes that restart the job without charge, if the first failure has one.
                    items:
                      format: int32
                      maximum: 255
                      minimum: 1
                      type: integer
                    maxItems: 255
                    type: array
                  hangTimeoutSeconds:
                    description: "No output from any rank for this long is a failure. Default: no limit."
                    maximum: 2000000000
                    minimum: 1
                    type: integer
                  lostTimeoutSeconds:
                    description: "After this much silence a replica kills its own ranks, and the gang gives it up. Default: 30."
                    maximum: 600
                    minimum: 10
                    type: integer
                  maxRestarts:
                    description: "Restarts that the job's own failures may use. Preemption, eviction, deletion and node loss are free. Default: 3."
                    maximum: 2000000000
                    minimum: 0
                    type: integer
                  resetAfterSeconds:
                    description: "Running this long with no charged failure gives back all of `maxRestarts`. Default: never."
                    maximum: 2000000000
                    minimum: 1
                    type: integer
                  restartStrategy:
                    description: "InPlace restarts the processes inside the running pods, and replaces a lost pod alone; Recreate always makes all new pods. Default: InPlace with the agent."
                    enum:
                    - InPlace
                    - Recreate
                    - inplace
                    - recreate
                    type: string
                  rules:
                    description: >-
                      What to do about a concern, or about a failure with some text, instead of the
                      default. The first that fits wins.
                    items:
                      description: What to do about one kind of concern, or about failures with some text.
                      properties:
                        action:
                          description: Report, Restart, ReplaceNode, Suspend or Fail.
                          enum:
                          - Report
                          - Restart
                          - ReplaceNode
                          - Suspend
                          - Fail
                          - report
                          - restart
                          - replacenode
                          - suspend
                          - fail
                          type: string
                        afterSeconds:
                          description: "How long the concern must have lasted. Default: the kind's own time."
                          maximum: 2000000000
                          minimum: 1
                          type: integer
                        pattern:
                          description: "Instead of `when`: a regular expression to find in one of a failed rank's last lines."
                          maxLength: 512
                          minLength: 1
                          type: string
                        when:
                          description: >-
                            NoProgress, Hung, Idle, Diverged, StartedOver, Disconnected, ProgramError,
                            HardwareError, DiskFull or ImageMissing.
                          enum:
                          - NoProgress
                          - Hung
                          - Idle
                          - Diverged
                          - StartedOver
                          - Disconnected
                          - ProgramError
                          - HardwareError
                          - DiskFull
                          - ImageMissing
                          - noprogress
                          - hung
                          - idle
                          - diverged
                          - startedover
                          - disconnected
                          - programerror
                          - hardwareerror
                          - diskfull
                          - imagemissing
                          type: string
                      required:
                      - action
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .when
                        message: a rule needs exactly one of when and pattern
                        rule: has(self.when) != has(self.pattern)
                      - fieldPath: .afterSeconds
                        message: "a rank that has failed cannot be waited for: remove it"
                        rule: "!has(self.afterSeconds) || has(self.when) && !(self.when in [\"programerror\", \"ProgramError\", \"hardwareerror\", \"HardwareError\", \"diskfull\", \"DiskFull\"])"
                    maxItems: 32
                    type: array
                  spares:
                    description: "Extra pods that hold a node and its devices, ready to take a lost replica's place. Default: 0."
                    maximum: 1000
                    minimum: 0
                    type: integer
                  startTimeoutSeconds:
                    description: "The time allowed from an attempt's first scheduled pod until its last, and from then until all ranks have started. Only the second is charged. Default: 1800."
                    maximum: 2000000000
                    minimum: 1
                    type: integer
                  stepTimeoutSeconds:
                    description: "Once a step has been seen since the ranks last started, no new one for this long is a failure, whatever else is printed. Default: no limit."
                    maximum: 2000000000
                    minimum: 1
                    type: integer
                  warmRestart:
                    description: "Whether each rank whose command is Python has a standby: its next process, with the libraries already imported. Default: true."
                    type: boolean
                type: object
                x-kubernetes-validations:
                - fieldPath: .freeExitCodes
                  message: "one of these is also fatal: keep it in one list"
                  rule: "!has(self.freeExitCodes) || !has(self.fatalExitCodes) || !sets.intersects(self.freeExitCodes, self.fatalExitCodes)"
              hyperparameterFormat:
                description: "How hyperparameters become arguments. Default: `--key value`."
                properties:
                  first:
                    description: "Keys that go before the sorted rest, in this order. Default: config, config_file and config-file."
                    items:
                      type: string
                    maxItems: 1000
                    type: array
                  floats:
                    description: >-
                      Keys whose whole numbers keep a point. Kubernetes stores 0.0 as 0, which a type
                      check may refuse.
                    items:
                      type: string
                    maxItems: 1000
                    type: array
                  lists:
                    description: "Words gives `--x 1 2`, JSON `--x [1,2]`, Comma `--x 1,2` and Repeat `--x 1 --x 2`. Default: Words for Flags, JSON for the others. Nested lists are always JSON."
                    enum:
                    - Words
                    - JSON
                    - Comma
                    - Repeat
                    - words
                    - json
                    - comma
                    - repeat
                    type: string
                  omit:
                    description: Keys that are not passed as arguments.
                    items:
                      type: string
                    maxItems: 1000
                    type: array
                  style:
                    description: >-
                      Flags (the default) gives `--lr 0.1`, Equals `--lr=0.1`, and Hydra and KeyValue
                      `lr=0.1`. Only Hydra quotes text. None passes no arguments.
                    enum:
                    - Flags
                    - Equals
                    - Hydra
                    - KeyValue
                    - None
                    - flags
                    - equals
                    - hydra
                    - keyvalue
                    - none
                    type: string
                  switches:
                    description: "Keys that are bare flags: present when true, absent when false."
                    items:
                      type: string
                    maxItems: 1000
                    type: array
                type: object
              hyperparameters:
                description: >-
                  Any keys and values. They follow `args`, sorted by key, as literal text, and
                  are in MUSTER_HYPERPARAMETERS as JSON. Nulls are left out.
                type: object
                x-kubernetes-preserve-unknown-fields: true
              image:
                description: The container image of every replica.
                maxLength: 1024
                minLength: 1
                type: string
              launcher:
                description: "How the command is started. Default: inferred from its first word."
                properties:
                  agent:
                    description: "False gives plain pods that run the command directly, and refuses what needs the agent. Default: true."
                    type: boolean
                  args:
                    description: "MPI, Poprun and SageMaker: extra words for mpirun or poprun. Ray: extra words for `ray start`."
                    items:
                      type: string
                    maxItems: 1000
                    type: array
                  ipusPerModelReplica:
                    description: "Poprun: the IPUs that one copy of the model spans. Default: 1."
                    maximum: 1024
                    minimum: 1
                    type: integer
                  modelReplicas:
                    description: "Poprun: copies of the model in total. Default: enough to use all IPUs."
                    maximum: 10240000
                    minimum: 1
                    type: integer
                  port:
                    description: "MASTER_PORT, and the port of the head under Ray. Default: 29500."
                    maximum: 65535
                    minimum: 1
                    type: integer
                  processes:
                    description: "MPI: a total of ranks smaller than all slots."
                    maximum: 10240000
                    minimum: 1
                    type: integer
                  processesPerReplica:
                    description: "Ranks in each pod. Default: the device count, or 1 on the CPU. It is always 1 for JAX and TensorFlow, and for Poprun the default is one for each model replica."
                    maximum: 1024
                    minimum: 1
                    type: integer
                  type:
                    description: "PerDevice starts the command once per device, PerPod once per pod, and Driver once in replica 0. MPI, Poprun, XLA, JAX, TensorFlow, SageMaker and Ray add what those systems need. Default: inferred from the program that the command runs."
                    enum:
                    - PerDevice
                    - PerPod
                    - Driver
                    - MPI
                    - Poprun
                    - XLA
                    - JAX
                    - TensorFlow
                    - SageMaker
                    - Ray
                    - perdevice
                    - perpod
                    - driver
                    - mpi
                    - poprun
                    - xla
                    - jax
                    - tensorflow
                    - sagemaker
                    - ray
                    type: string
                type: object
                x-kubernetes-validations:
                - fieldPath: .processes
                  message: "this is only for type MPI: remove it or change the type"
                  rule: "!has(self.processes) || !has(self.type) || has(self.type) && self.type in [\"MPI\", \"mpi\"]"
                - fieldPath: .ipusPerModelReplica
                  message: "this is only for type Poprun: remove it or change the type"
                  rule: "!has(self.ipusPerModelReplica) || !has(self.type) || has(self.type) && self.type in [\"Poprun\", \"poprun\"]"
                - fieldPath: .modelReplicas
                  message: "this is only for type Poprun: remove it or change the type"
                  rule: "!has(self.modelReplicas) || !has(self.type) || has(self.type) && self.type in [\"Poprun\", \"poprun\"]"
              logs:
                description: >-
                  Where the ranks' output goes besides the pods' logs. Editable, for pods made
                  afterwards.
                properties:
                  folder:
                    description: >-
                      A folder on one of the job's volumes. Each rank's output is also written to
                      FOLDER/JOB/run-R/start-S/rank-N.log.
                    maxLength: 1024
                    minLength: 1
                    type: string
                  rankPrefix:
                    description: "Whether a line begins with `[rank N]` where a pod has several ranks. Default: true."
                    type: boolean
                type: object
              metrics:
                description: "How the step and the metrics are learnt. Default: from the ranks' output. Editable, for pods made afterwards."
                properties:
                  auto:
                    description: "Whether to read progress bars and lines such as `step 120 loss 0.57`, and to serve the endpoint that Transformers reports to. Default: true."
                    type: boolean
                  patterns:
                    description: >-
                      Values to find in the ranks' output. They win over those that are found by
                      themselves.
                    items:
                      description: One value to find in a line of output.
                      properties:
                        name:
                          description: The metric's name. `step`, `total_steps` and `epoch` mean those.
                          maxLength: 64
                          minLength: 1
                          type: string
                        pattern:
                          description: A regular expression with one group, which is the value.
                          maxLength: 512
                          minLength: 1
                          type: string
                      required:
                      - name
                      - pattern
                      type: object
                    maxItems: 32
                    type: array
                  totalSteps:
                    description: The steps of the whole run, for a program that does not say.
                    maximum: 9007199254740991
                    minimum: 1
                    type: integer
                  track:
                    description: "The metric whose curve and best value are kept. Default: the training loss, to minimize."
                    properties:
                      goal:
                        description: "Minimize or Maximize. Default: Minimize."
                        enum:
                        - Minimize
                        - Maximize
                        - minimize
                        - maximize
                        type: string
                      name:
                        description: "Its name in `status.training.metrics`. Default: that of the training loss."
                        maxLength: 64
                        minLength: 1
                        type: string
                      steps:
                        description: "Steps at which to keep its value: the first that comes at or after each."
                        items:
                          maximum: 9007199254740991
                          minimum: 0
                          type: integer
                        maxItems: 16
                        type: array
                    type: object
                type: object
              podTTLSecondsAfterFinished:
                description: "Deletes the pods this long after the end and keeps the job: the clean-up for GitOps. Editable at any time."
                maximum: 2000000000
                minimum: 0
                type: integer
              podTemplate:
                description: Any other pod setting, merged over what muster renders.
                properties:
                  metadata:
                    description: Labels and annotations for every pod.
                    properties:
                      annotations:
                        additionalProperties:
                          type: string
                        description: Annotations.
                        type: object
                      labels:
                        additionalProperties:
                          type: string
                        description: Labels, besides the job's own.
                        type: object
                    type: object
                  spec:
                    description: >-
                      Part of a pod's spec. Lists merge by their Kubernetes keys, and tolerations are
                      appended. The main container is `trainer`; what has a field in the job is
                      refused here.
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
              replicas:
                description: "The number of pods. Default: 1, or on a TPU the hosts of all slices."
                maximum: 10000
                minimum: 1
                type: integer
              resources:
                description: >-
                  CPU, memory and other resources of each replica, as in a container. Devices
                  belong in `accelerator`.
                properties:
                  claims:
                    description: >-
                      Claims lists the names of resources, defined in spec.resourceClaims, that are
                      used by this container. This field depends on the DynamicResourceAllocation
                      feature gate. This field is immutable. It can only be set for containers.
                    items:
                      description: ResourceClaim references one entry in PodSpec.ResourceClaims.
                      properties:
                        name:
                          description: >-
                            Name must match the name of one entry in pod.spec.resourceClaims of the Pod
                            where this field is used. It makes that resource available inside a container.
                          type: string
                        request:
                          description: >-
                            Request is the name chosen for a request in the referenced claim. If empty,
                            everything from the claim is made available, otherwise only the result of this
                            request.
                          type: string
                      required:
                      - name
                      type: object
                    type: array
                  limits:
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                    description: "Limits describes the maximum amount of compute resources allowed. More info: https://kubernetes.io/docs/concepts/configuration/manage-resources-containers/"
                    type: object
                  requests:
                    additionalProperties:
                      x-kubernetes-preserve-unknown-fields: true
                    description: "Requests describes the minimum amount of compute resources required. If Requests is omitted for a container, it defaults to Limits if that is explicitly specified, otherwise to an implementation-defined value. Requests cannot exceed Limits. More info: https://kubernetes.io/docs/concepts/configuration/manage-resources-containers/"
                    type: object
                type: object
              scheduling:
                description: "Gang scheduling. Default: the operator's setting. Kueue is chosen by the label `kueue.x-k8s.io/queue-name`."
                properties:
                  gang:
                    description: "None, Volcano, Coscheduling or KAI. Default: the operator's setting."
                    enum:
                    - None
                    - Volcano
                    - Coscheduling
                    - KAI
                    - none
                    - volcano
                    - coscheduling
                    - kai
                    type: string
                  queue:
                    description: "Volcano and KAI: the queue to join."
                    maxLength: 253
                    minLength: 1
                    type: string
                type: object
                x-kubernetes-validations:
                - fieldPath: .queue
                  message: >-
                    only Volcano and KAI have queues; for Kueue, set the label
                    kueue.x-k8s.io/queue-name
                  rule: "!has(self.queue) || !has(self.gang) || self.gang in ['Volcano', 'volcano', 'KAI', 'kai']"
              setup:
                description: >-
                  A command that runs once in each pod, before any rank, and not again on a
                  restart in place. It has the pod's variables, but none of rank or size.
                items:
                  type: string
                maxItems: 1000
                type: array
              successPolicy:
                description: >-
                  AllRanks (the default) succeeds when every rank has exited 0. RankZero succeeds
                  when rank 0 has, and the others then get SIGTERM and the grace period.
                enum:
                - AllRanks
                - RankZero
                - allranks
                - rankzero
                type: string
              suspend:
                description: >-
                  True stops the pods and keeps the job; false resumes it. No restart is charged.
                  Editable at any time.
                type: boolean
              ttlSecondsAfterFinished:
                description: >-
                  Deletes the job this long after the end. A GitOps tool that heals drift would
                  then run it again. Editable at any time.
                maximum: 2000000000
                minimum: 0
                type: integer
              updatePolicy:
                description: >-
                  An edit to what runs starts a new run. Reject (the default) refuses such an
                  edit once a rank has started, unless the job has failed. Rerun always allows it.
                enum:
                - Reject
                - Rerun
                - reject
                - rerun
                type: string
              volumeClaimTemplates:
                description: >-
                  A PersistentVolumeClaim for each replica, as in a StatefulSet. Each template's
                  name is a volume to mount. The claims outlive the pods, and are deleted with the
                  job.
                items:
                  description: What each replica's PersistentVolumeClaim is made from.
                  properties:
                    apiVersion:
                      description: Ignored, as in a StatefulSet.
                      maxLength: 63
                      type: string
                    kind:
                      description: Ignored, as in a StatefulSet.
                      maxLength: 63
                      type: string
                    metadata:
                      description: The volume's name, and the claims' labels and annotations.
                      properties:
                        annotations:
                          additionalProperties:
                            type: string
                          description: Annotations.
                          type: object
                        labels:
                          additionalProperties:
                            type: string
                          description: Labels, besides muster's own.
                          type: object
                        name:
                          description: The volume's name in `volumeMounts`. A claim is named NAME-JOB-REPLICA.
                          maxLength: 63
                          minLength: 1
                          type: string
                      required:
                      - name
                      type: object
                    spec:
                      description: The spec of a PersistentVolumeClaim.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                  required:
                  - metadata
                  - spec
                  type: object
                maxItems: 20
                type: array
              volumeMounts:
                description: Where the volumes appear, as in a container.
                items:
                  description: VolumeMount describes a mounting of a Volume within a container.
                  properties:
                    bindMountOptions:
                      description: >-
                        bindMountOptions is the list of additional bind mount options to apply when
                        mounting this volume into the container. Allowed values are noexec, nodev, and
                        nosuid. These are Linux mount options and have no effect on Windows nodes. This field
                        is not supported with image volumes. This is an alpha field and requires enabling
                        the VolumeBindMountOptions feature gate.
                      items:
                        type: string
                      type: array
                    mountPath:
                      description: Path within the container at which the volume should be mounted.
                      type: string
                    mountPropagation:
                      description: >-
                        mountPropagation determines how mounts are propagated from the host to
                        container and the other way around. When not set, MountPropagationNone is used. This
                        field is beta in 1.10. When RecursiveReadOnly is set to IfPossible or to Enabled,
                        MountPropagation must be None or unspecified (which defaults to None).
                      type: string
                    name:
                      description: This must match the Name of a Volume.
                      type: string
                    readOnly:
                      description: >-
                        Mounted read-only if true, read-write otherwise (false or unspecified).
                        Defaults to false.
                      type: boolean
                    recursiveReadOnly:
                      description: >-
                        RecursiveReadOnly specifies whether read-only mounts should be handled
                        recursively. If ReadOnly is false, this field has no meaning and must be unspecified. If
                        ReadOnly is true, and this field is set to Disabled, the mount is not made
                        recursively read-only. If this field is set to IfPossible, the mount is made
                        recursively read-only, if it is supported by the container runtime. If this field is set to
                        Enabled, the mount is made recursively read-only if it is supported by the
                        container runtime, otherwise the pod will not be started and an error will be
                        generated to indicate the reason. If this field is set to IfPossible or Enabled,
                        MountPropagation must be set to None (or be unspecified, which defaults to None). If this
                        field is not specified, it is treated as an equivalent of Disabled.
                      type: string
                    subPath:
                      description: >-
                        Path within the volume from which the container's volume should be mounted.
                        Defaults to "" (volume's root).
                      type: string
                    subPathExpr:
                      description: >-
                        Expanded path within the volume from which the container's volume should be
                        mounted. Behaves similarly to SubPath but environment variable references
                        $(VAR_NAME) are expanded using the container's environment. Defaults to "" (volume's root).
                        SubPathExpr and SubPath are mutually exclusive.
                      type: string
                  required:
                  - mountPath
                  - name
                  type: object
                maxItems: 200
                type: array
              volumes:
                description: Volumes, as in a pod.
                items:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                maxItems: 200
                type: array
              workingDir:
                description: "The folder in which the command starts. Default: the image's, or with `code` /muster/code, which a relative one is then within."
                maxLength: 4096
                type: string
            required:
            - image
            type: object
          status:
            default:
              observedGeneration: -1
            description: The state of the job's current run.
            properties:
              accelerator:
                description: The devices of all replicas, such as `32 GPU`.
                type: string
              attempt:
                description: The gang of pods within the run, from 1.
                minimum: 0
                type: integer
              avoidedNodes:
                description: "The nodes that this run's later pods stay off if they can: the latest 16 with evidence against them."
                items:
                  type: string
                type: array
              completionTime:
                description: When this run succeeded or failed.
                format: date-time
                type: string
              concerns:
                description: What muster has noticed about the training, at most one of each type.
                items:
                  description: Something that muster has noticed about the training.
                  properties:
                    message:
                      description: What was seen, and what to do next.
                      type: string
                    node:
                      description: The node that it is about, if that is known.
                      type: string
                    rank:
                      description: The rank that it is about, if that is known.
                      minimum: 0
                      type: integer
                    since:
                      description: When it began.
                      format: date-time
                      type: string
                    type:
                      description: Its kind, as `when` in `failurePolicy.rules` names it.
                      type: string
                  type: object
                type: array
              conditions:
                description: >-
                  Suspended, Succeeded, Failed, Finished and Healthy for `kubectl wait`;
                  Reconciling, Ready and Stalled for GitOps tools.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed. If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              disruptions:
                description: Restarts of this run that were free.
                minimum: 0
                type: integer
              failures:
                description: >-
                  The last 5 failures, oldest first. Each names the first thing to break, not the
                  peers that it took down.
                items:
                  description: The first thing to break in one failure.
                  properties:
                    charged:
                      description: Whether it counted against the job.
                      type: boolean
                    concern:
                      description: >-
                        The type of the concern that it was or that it showed, such as Hung or
                        ProgramError.
                      type: string
                    downSeconds:
                      description: The time from the break until the ranks had started again.
                      minimum: 0
                      type: integer
                    error:
                      description: The line that names the error.
                      type: string
                    exitCode:
                      description: The exit code; after a signal, 128 plus its number.
                      format: int32
                      type: integer
                    falseStart:
                      description: >-
                        True if it came before its start's first step, so that the next start takes an
                        earlier checkpoint.
                      type: boolean
                    lostSeconds:
                      description: >-
                        The time from the break until the training was back at the step that it had
                        reached, or broke again.
                      minimum: 0
                      type: integer
                    lostSteps:
                      description: How many steps the ranks showed a second time meanwhile.
                      minimum: 0
                      type: integer
                    message:
                      description: The rank's last lines, or an explanation.
                      type: string
                    node:
                      description: That pod's node.
                      type: string
                    nodeAtFault:
                      description: >-
                        Whether the evidence is against the node or clears it. Absent if it does
                        neither.
                      type: boolean
                    pod:
                      description: That replica's pod.
                      type: string
                    rank:
                      description: The rank, if one is to blame.
                      minimum: 0
                      type: integer
                    reason:
                      description: The kind of failure, such as Error, OutOfMemory, Preempted or NodeLost.
                      type: string
                    remedy:
                      description: "What was done about it: InPlace, ReplacePod, Spare, Shrink, NewPods, Suspend or None."
                      type: string
                    replica:
                      description: The replica, if one is to blame.
                      minimum: 0
                      type: integer
                    sidecar:
                      description: A sidecar of that pod that had just failed, and may be the cause.
                      type: string
                    signature:
                      description: >-
                        The kind of that error, if muster knows its text, such as Startup or
                        DeviceMemory.
                      type: string
                    step:
                      description: The last step that the ranks had shown since they started.
                      minimum: 0
                      type: integer
                    suspect:
                      description: A rank that was somewhere else than its peers.
                      properties:
                        blamed:
                          description: >-
                            Whether the failure counts against its pod and node, since the others were
                            waiting for it.
                          type: boolean
                        location:
                          description: Its innermost function outside the libraries, or its state if it is not Python.
                          type: string
                        node:
                          description: That pod's node.
                          type: string
                        pod:
                          description: That replica's pod.
                          type: string
                        rank:
                          description: Its rank, if its launcher gave that in a variable.
                          minimum: 0
                          type: integer
                        replica:
                          description: Its replica.
                          minimum: 0
                          type: integer
                        stack:
                          description: A function to a line, the innermost first.
                          type: string
                      type: object
                    time:
                      description: When it broke.
                      format: date-time
                      type: string
                  required:
                  - charged
                  - reason
                  type: object
                type: array
              history:
                description: The last 10 earlier runs, oldest first.
                items:
                  description: A run as it stood when the next began.
                  properties:
                    completionTime:
                      description: When it succeeded or failed, if it did.
                      format: date-time
                      type: string
                    message:
                      description: Its last message.
                      type: string
                    metrics:
                      additionalProperties:
                        type: string
                      description: The last value of each of its metrics.
                      type: object
                    phase:
                      description: Where a run stands.
                      enum:
                      - Queued
                      - Starting
                      - Running
                      - Restarting
                      - Suspended
                      - Succeeded
                      - Failed
                      type: string
                    run:
                      description: Its number.
                      minimum: 0
                      type: integer
                    startTime:
                      description: When its ranks first started.
                      format: date-time
                      type: string
                    step:
                      description: Its last step.
                      minimum: 0
                      type: integer
                  type: object
                type: array
              launcher:
                description: The launcher type, as given or inferred.
                type: string
              message:
                description: One line that says why the job is not running, or what broke.
                type: string
              observedGeneration:
                description: >-
                  The generation of the spec that this status describes; -1 until the operator
                  has seen the job.
                format: int64
                type: integer
              phase:
                description: Where a run stands.
                enum:
                - Queued
                - Starting
                - Running
                - Restarting
                - Suspended
                - Succeeded
                - Failed
                type: string
              processes:
                description: Ranks in total.
                minimum: 0
                type: integer
              progress:
                description: The operator's own notes. Do not build on them.
                properties:
                  activeSeconds:
                    description: Time counted towards the deadline before `activeTime`.
                    minimum: 0
                    type: integer
                  activeTime:
                    description: Since when time has been counting towards the deadline.
                    format: date-time
                    type: string
                  agent:
                    description: Whether its pods run the agent.
                    type: boolean
                  brokenTime:
                    description: When it was first seen broken, while the cause is awaited.
                    format: date-time
                    type: string
                  cleanSeconds:
                    description: The time that has counted towards `resetAfterSeconds`.
                    minimum: 0
                    type: integer
                  downTime:
                    description: Since when the ranks have been down because of a failure.
                    format: date-time
                    type: string
                  excused:
                    description: Free restarts that the job may itself have caused, since it last ran steadily.
                    minimum: 0
                    type: integer
                  fenceTime:
                    description: >-
                      Until when a replaced pod may still be running, if no kubelet says that it has
                      ended.
                    format: date-time
                    type: string
                  forgiven:
                    description: Charged restarts that `resetAfterSeconds` has given back.
                    minimum: 0
                    type: integer
                  hasSecret:
                    description: Whether the job's Secret has been made. The operator may not read it.
                    type: boolean
                  held:
                    description: Objects to give back when the job ends or is suspended.
                    items:
                      description: An object that reserves something for the job.
                      properties:
                        kind:
                          description: What it is.
                          enum:
                          - Service
                          - ClaimTemplate
                          - Workload
                          - VolcanoGroup
                          - CoschedulingGroup
                          - KaiGroup
                          type: string
                        name:
                          description: Its name, in the job's namespace.
                          type: string
                      required:
                      - kind
                      - name
                      type: object
                    type: array
                  jobName:
                    description: >-
                      The job's name when the run finished. A copy of the job under another name has
                      not finished.
                    type: string
                  minReplicas:
                    description: >-
                      The least size that was allowed when the attempt began, if the job had
                      `elastic`.
                    minimum: 0
                    type: integer
                  ranSeconds:
                    description: For how long the ranks ran in this run's earlier starts.
                    minimum: 0
                    type: integer
                  replacingTime:
                    description: Since when the gang has been waiting for replacements, or for a resize.
                    format: date-time
                    type: string
                  replicas:
                    description: The size of the current attempt's gang.
                    minimum: 0
                    type: integer
                  reported:
                    description: >-
                      The counters as the attempt's agents last reported them, once the operator has
                      added to the run's.
                    properties:
                      disruptions:
                        description: Those that were free.
                        minimum: 0
                        type: integer
                      restarts:
                        description: Those that were charged.
                        minimum: 0
                        type: integer
                    required:
                    - disruptions
                    - restarts
                    type: object
                  requeue:
                    description: >-
                      Whether the job must queue again, since it was restarted with another quota
                      than it wants.
                    type: boolean
                  restartRequest:
                    description: The last value of the restart annotation that was acted on.
                    type: string
                  retryTime:
                    description: Nothing more is made before this time.
                    format: date-time
                    type: string
                  runningTime:
                    description: When its ranks last started.
                    format: date-time
                    type: string
                  seatedTime:
                    description: >-
                      When pods that exist were last given a new place, until the ranks have started
                      there.
                    format: date-time
                    type: string
                  seating:
                    description: The current attempt's last resize. `seats` count from there.
                    properties:
                      number:
                        description: How many times the attempt has been resized.
                        minimum: 0
                        type: integer
                      pods:
                        description: Each replica's first pod at this size, by the end of its name.
                        items:
                          type: string
                        type: array
                      started:
                        description: >-
                          Whether an agent has reported a start at this size, which shows that no earlier
                          rank still runs.
                        type: boolean
                    type: object
                  seats:
                    description: The replicas of the current attempt that have had more than one pod.
                    items:
                      description: A replica whose pod has been replaced within an attempt.
                      properties:
                        ended:
                          description: How many of those, from the first on, are known to run nothing.
                          minimum: 0
                          type: integer
                        incarnation:
                          description: How many pods it had before the present one.
                          minimum: 0
                          type: integer
                        lost:
                          description: >-
                            Whether an earlier pod's node is lost or going, so that the present one must
                            stay off it.
                          type: boolean
                        made:
                          description: Whether the present one has been made, so that it is lost if it is missing.
                          type: boolean
                        replica:
                          description: The replica.
                          minimum: 0
                          type: integer
                        spare:
                          description: The number of the spare that is its present pod, if one is.
                          minimum: 0
                          type: integer
                        started:
                          description: Whether its ranks have started.
                          type: boolean
                      type: object
                    type: array
                  setbacks:
                    description: >-
                      Attempts that have ended since the job last ran steadily. The back-off grows
                      with it.
                    minimum: 0
                    type: integer
                  spares:
                    description: The current attempt's spares.
                    properties:
                      joining:
                        description: Those that have a place, and whose ranks have yet to start.
                        items:
                          minimum: 0
                          type: integer
                        type: array
                      next:
                        description: The number of the next.
                        minimum: 0
                        type: integer
                      problem:
                        description: Why the last one failed, or could not be made.
                        type: string
                      retryTime:
                        description: No more are made before this time.
                        format: date-time
                        type: string
                      waiting:
                        description: Those that wait for a place in the gang.
                        items:
                          minimum: 0
                          type: integer
                        type: array
                    type: object
                  stage:
                    description: How far the current attempt has come.
                    enum:
                    - Waiting
                    - Creating
                    - Created
                    type: string
                  starts:
                    description: Times that this run's ranks have been started.
                    minimum: 0
                    type: integer
                  stopping:
                    description: The attempt that ended last, until all its trainers are accounted for.
                    properties:
                      attempt:
                        description: Its number within the run.
                        minimum: 0
                        type: integer
                      graceSeconds:
                        description: Its pods' grace period.
                        minimum: 0
                        type: integer
                      pods:
                        description: How many pods it is known to have had.
                        minimum: 0
                        type: integer
                      run:
                        description: Its run.
                        minimum: 0
                        type: integer
                      starts:
                        description: The value of `starts` if its ranks have started.
                        minimum: 0
                        type: integer
                      superseded:
                        description: >-
                          Whether the user has asked for the ranks to run again, even if these turn out
                          to have succeeded.
                        type: boolean
                      time:
                        description: When it ended.
                        format: date-time
                        type: string
                    required:
                    - attempt
                    - graceSeconds
                    - pods
                    - run
                    - starts
                    type: object
                  stragglerTime:
                    description: Until when the trainer of a pod that has vanished may still be running.
                    format: date-time
                    type: string
                  suspectNodes:
                    description: The latest nodes with one failure against them.
                    items:
                      type: string
                    type: array
                  suspendedByRule:
                    description: Whether a rule has suspended the job, until the restart annotation changes.
                    type: boolean
                type: object
              ready:
                description: Replicas whose ranks are running, such as `3/4`.
                type: string
              replicas:
                description: The present size, in replicas.
                minimum: 0
                type: integer
              restarts:
                description: Restarts of this run that were charged to `maxRestarts`.
                minimum: 0
                type: integer
              run:
                description: >-
                  The run, from 1. An edit to what runs, or a restart of a finished job, starts
                  the next.
                minimum: 0
                type: integer
              spares:
                description: The spares that are ready and that are wanted, such as `1/2`.
                type: string
              specHash:
                description: A hash of the fields that say what runs.
                type: string
              startTime:
                description: When this run's ranks first started.
                format: date-time
                type: string
              training:
                description: The step and the metrics of this run.
                properties:
                  atSteps:
                    description: Its value at each of `metrics.track.steps` that has been reached.
                    items:
                      description: A metric's value at one step.
                      properties:
                        step:
                          description: The step.
                          minimum: 0
                          type: integer
                        value:
                          description: The value.
                          type: string
                      required:
                      - step
                      - value
                      type: object
                    type: array
                  best:
                    description: Its best value.
                    properties:
                      step:
                        description: The step.
                        minimum: 0
                        type: integer
                      value:
                        description: The value.
                        type: string
                    required:
                    - step
                    - value
                    type: object
                  checkpoint:
                    description: The last checkpoint that muster knows of.
                    properties:
                      path:
                        description: Its file or folder, in the pods.
                        type: string
                      step:
                        description: Its step, if that is known.
                        minimum: 0
                        type: integer
                    required:
                    - path
                    type: object
                  curve:
                    description: At most 64 of its values, to four digits, over the whole run.
                    items:
                      description: A metric's value at one step.
                      properties:
                        step:
                          description: The step.
                          minimum: 0
                          type: integer
                        value:
                          description: The value.
                          type: string
                      required:
                      - step
                      - value
                      type: object
                    type: array
                  epoch:
                    description: The epoch, as the program numbers it.
                    format: double
                    type: number
                  eta:
                    description: The ETA column.
                    type: string
                  firstStep:
                    description: The first step after 0 that the run showed.
                    minimum: 0
                    type: integer
                  loss:
                    description: "The LOSS column: the training loss, to four digits."
                    type: string
                  metrics:
                    additionalProperties:
                      type: string
                    description: >-
                      The last value of each metric, at most 32. A name is as printed, with `_` for
                      spaces.
                    type: object
                  progress:
                    description: "The PROGRESS column: a percentage, or the step if the total is not known."
                    type: string
                  remainingSeconds:
                    description: The time left, at the pace since the ranks last started.
                    minimum: 0
                    type: integer
                  standbys:
                    description: "Ready if a restart would be warm. Otherwise why not: TurnedOff, Launcher, NotPython, NoImports, LowMemory or Ended."
                    type: string
                  step:
                    description: The last step. A program that counts only epochs has those as its steps.
                    minimum: 0
                    type: integer
                  totalSteps:
                    description: The steps of the whole run.
                    minimum: 0
                    type: integer
                  tracked:
                    description: The metric that `curve`, `best` and `atSteps` are of.
                    type: string
                  updateTime:
                    description: When the step or a metric last changed.
                    format: date-time
                    type: string
                type: object
            type: object
        required:
        - spec
        title: TrainingJob
        type: object
        x-kubernetes-validations:
        - message: "metadata.name is longer than 63 characters: shorten it"
          rule: size(self.metadata.name) <= 63
        - fieldPath: .spec
          message: "this run has started: set spec.updatePolicy to Rerun to start a new one, or give the job another name"
          messageExpression: "(!(has(self.spec.accelerator) ? has(oldSelf.spec.accelerator) && self.spec.accelerator == oldSelf.spec.accelerator : !has(oldSelf.spec.accelerator)) ? 'spec.accelerator' : !(has(self.spec.args) ? has(oldSelf.spec.args) && self.spec.args == oldSelf.spec.args : !has(oldSelf.spec.args)) ? 'spec.args' : !(has(self.spec.code) ? has(oldSelf.spec.code) && self.spec.code == oldSelf.spec.code : !has(oldSelf.spec.code)) ? 'spec.code' : !(has(self.spec.command) ? has(oldSelf.spec.command) && self.spec.command == oldSelf.spec.command : !has(oldSelf.spec.command)) ? 'spec.command' : !(has(self.spec.derivedHyperparameters) ? has(oldSelf.spec.derivedHyperparameters) && self.spec.derivedHyperparameters == oldSelf.spec.derivedHyperparameters : !has(oldSelf.spec.derivedHyperparameters)) ? 'spec.derivedHyperparameters' : !(has(self.spec.env) ? has(oldSelf.spec.env) && self.spec.env == oldSelf.spec.env : !has(oldSelf.spec.env)) ? 'spec.env' : !(has(self.spec.envFrom) ? has(oldSelf.spec.envFrom) && self.spec.envFrom == oldSelf.spec.envFrom : !has(oldSelf.spec.envFrom)) ? 'spec.envFrom' : !(has(self.spec.hyperparameterFormat) ? has(oldSelf.spec.hyperparameterFormat) && self.spec.hyperparameterFormat == oldSelf.spec.hyperparameterFormat : !has(oldSelf.spec.hyperparameterFormat)) ? 'spec.hyperparameterFormat' : !(has(self.spec.hyperparameters) ? has(oldSelf.spec.hyperparameters) && self.spec.hyperparameters == oldSelf.spec.hyperparameters : !has(oldSelf.spec.hyperparameters)) ? 'spec.hyperparameters' : !(has(self.spec.image) ? has(oldSelf.spec.image) && self.spec.image == oldSelf.spec.image : !has(oldSelf.spec.image)) ? 'spec.image' : !(has(self.spec.launcher) ? has(oldSelf.spec.launcher) && self.spec.launcher == oldSelf.spec.launcher : !has(oldSelf.spec.launcher)) ? 'spec.launcher' : !(has(self.spec.podTemplate) ? has(oldSelf.spec.podTemplate) && self.spec.podTemplate == oldSelf.spec.podTemplate : !has(oldSelf.spec.podTemplate)) ? 'spec.podTemplate' : !(has(self.spec.replicas) ? has(oldSelf.spec.replicas) && self.spec.replicas == oldSelf.spec.replicas : !has(oldSelf.spec.replicas)) ? 'spec.replicas' : !(has(self.spec.resources) ? has(oldSelf.spec.resources) && self.spec.resources == oldSelf.spec.resources : !has(oldSelf.spec.resources)) ? 'spec.resources' : !(has(self.spec.scheduling) ? has(oldSelf.spec.scheduling) && self.spec.scheduling == oldSelf.spec.scheduling : !has(oldSelf.spec.scheduling)) ? 'spec.scheduling' : !(has(self.spec.setup) ? has(oldSelf.spec.setup) && self.spec.setup == oldSelf.spec.setup : !has(oldSelf.spec.setup)) ? 'spec.setup' : !(has(self.spec.successPolicy) ? has(oldSelf.spec.successPolicy) && self.spec.successPolicy == oldSelf.spec.successPolicy : !has(oldSelf.spec.successPolicy)) ? 'spec.successPolicy' : !(has(self.spec.volumeClaimTemplates) ? has(oldSelf.spec.volumeClaimTemplates) && self.spec.volumeClaimTemplates == oldSelf.spec.volumeClaimTemplates : !has(oldSelf.spec.volumeClaimTemplates)) ? 'spec.volumeClaimTemplates' : !(has(self.spec.volumeMounts) ? has(oldSelf.spec.volumeMounts) && self.spec.volumeMounts == oldSelf.spec.volumeMounts : !has(oldSelf.spec.volumeMounts)) ? 'spec.volumeMounts' : !(has(self.spec.volumes) ? has(oldSelf.spec.volumes) && self.spec.volumes == oldSelf.spec.volumes : !has(oldSelf.spec.volumes)) ? 'spec.volumes' : !(has(self.spec.workingDir) ? has(oldSelf.spec.workingDir) && self.spec.workingDir == oldSelf.spec.workingDir : !has(oldSelf.spec.workingDir)) ? 'spec.workingDir' : 'spec') + ': this run has started: set spec.updatePolicy to Rerun to start a new one, or give the job another name'"
          rule: "!has(oldSelf.status) || !has(oldSelf.status.startTime) || self.spec == oldSelf.spec || has(self.spec.updatePolicy) && self.spec.updatePolicy in ['Rerun', 'rerun'] || has(oldSelf.status.phase) && oldSelf.status.phase == 'Failed' || (has(self.spec.accelerator) ? has(oldSelf.spec.accelerator) && self.spec.accelerator == oldSelf.spec.accelerator : !has(oldSelf.spec.accelerator)) && (has(self.spec.args) ? has(oldSelf.spec.args) && self.spec.args == oldSelf.spec.args : !has(oldSelf.spec.args)) && (has(self.spec.code) ? has(oldSelf.spec.code) && self.spec.code == oldSelf.spec.code : !has(oldSelf.spec.code)) && (has(self.spec.command) ? has(oldSelf.spec.command) && self.spec.command == oldSelf.spec.command : !has(oldSelf.spec.command)) && (has(self.spec.derivedHyperparameters) ? has(oldSelf.spec.derivedHyperparameters) && self.spec.derivedHyperparameters == oldSelf.spec.derivedHyperparameters : !has(oldSelf.spec.derivedHyperparameters)) && (has(self.spec.env) ? has(oldSelf.spec.env) && self.spec.env == oldSelf.spec.env : !has(oldSelf.spec.env)) && (has(self.spec.envFrom) ? has(oldSelf.spec.envFrom) && self.spec.envFrom == oldSelf.spec.envFrom : !has(oldSelf.spec.envFrom)) && (has(self.spec.hyperparameterFormat) ? has(oldSelf.spec.hyperparameterFormat) && self.spec.hyperparameterFormat == oldSelf.spec.hyperparameterFormat : !has(oldSelf.spec.hyperparameterFormat)) && (has(self.spec.hyperparameters) ? has(oldSelf.spec.hyperparameters) && self.spec.hyperparameters == oldSelf.spec.hyperparameters : !has(oldSelf.spec.hyperparameters)) && (has(self.spec.image) ? has(oldSelf.spec.image) && self.spec.image == oldSelf.spec.image : !has(oldSelf.spec.image)) && (has(self.spec.launcher) ? has(oldSelf.spec.launcher) && self.spec.launcher == oldSelf.spec.launcher : !has(oldSelf.spec.launcher)) && (has(self.spec.podTemplate) ? has(oldSelf.spec.podTemplate) && self.spec.podTemplate == oldSelf.spec.podTemplate : !has(oldSelf.spec.podTemplate)) && (has(self.spec.replicas) ? has(oldSelf.spec.replicas) && self.spec.replicas == oldSelf.spec.replicas : !has(oldSelf.spec.replicas)) && (has(self.spec.resources) ? has(oldSelf.spec.resources) && self.spec.resources == oldSelf.spec.resources : !has(oldSelf.spec.resources)) && (has(self.spec.scheduling) ? has(oldSelf.spec.scheduling) && self.spec.scheduling == oldSelf.spec.scheduling : !has(oldSelf.spec.scheduling)) && (has(self.spec.setup) ? has(oldSelf.spec.setup) && self.spec.setup == oldSelf.spec.setup : !has(oldSelf.spec.setup)) && (has(self.spec.successPolicy) ? has(oldSelf.spec.successPolicy) && self.spec.successPolicy == oldSelf.spec.successPolicy : !has(oldSelf.spec.successPolicy)) && (has(self.spec.volumeClaimTemplates) ? has(oldSelf.spec.volumeClaimTemplates) && self.spec.volumeClaimTemplates == oldSelf.spec.volumeClaimTemplates : !has(oldSelf.spec.volumeClaimTemplates)) && (has(self.spec.volumeMounts) ? has(oldSelf.spec.volumeMounts) && self.spec.volumeMounts == oldSelf.spec.volumeMounts : !has(oldSelf.spec.volumeMounts)) && (has(self.spec.volumes) ? has(oldSelf.spec.volumes) && self.spec.volumes == oldSelf.spec.volumes : !has(oldSelf.spec.volumes)) && (has(self.spec.workingDir) ? has(oldSelf.spec.workingDir) && self.spec.workingDir == oldSelf.spec.workingDir : !has(oldSelf.spec.workingDir))"
    selectableFields:
    - jsonPath: .status.phase
    served: true
    storage: true
    subresources:
      status: {}
{{- end }}
