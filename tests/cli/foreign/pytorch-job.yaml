apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: speech
  namespace: audio
  labels: {kueue.x-k8s.io/queue-name: research}
spec:
  nprocPerNode: "4"
  elasticPolicy: {minReplicas: 2, maxReplicas: 6, rdzvBackend: c10d}
  runPolicy:
    backoffLimit: 6
    cleanPodPolicy: All
    managedBy: kueue.x-k8s.io/multikueue
    schedulingPolicy: {priorityClass: high, minAvailable: 4}
  pytorchReplicaSpecs:
    Master:
      restartPolicy: OnFailure
      template:
        spec:
          nodeSelector: {pool: steady}
          containers:
          - name: pytorch
            image: example.org/speech:2
            resources: {limits: {nvidia.com/gpu: 4, memory: 96Gi}}
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template:
        metadata:
          annotations: {sidecar.istio.io/inject: "false"}
        spec:
          volumes: [{name: cache, emptyDir: {}}]
          containers:
          - {name: exporter, image: example.org/exporter:1}
          - name: pytorch
            image: example.org/speech:2
            imagePullPolicy: Always
            command:
            - bash
            - -c
            - |
              cd /src
              torchrun fit.py --store tcp://speech-master-0.audio.svc:23456
            env:
            - {name: LOG, value: info}
            - {name: WORLD_SIZE, value: "16"}
            - {name: LOG, value: debug}
            ports: [{name: pytorchjob-port, containerPort: 23456}]
            resources: {limits: {nvidia.com/gpu: 4, memory: 64Gi}, requests: {nvidia.com/gpu: "4"}}
            volumeMounts: [{name: cache, mountPath: /cache}]
