# The same job with another learning rate: kubectl apply -k examples/kustomize/slow
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
nameSuffix: -slow
patches:
  - patch: |
      apiVersion: muster.dev/v1alpha1
      kind: TrainingJob
      metadata: {name: classifier}
      spec:
        hyperparameters: {lr: 0.01}
