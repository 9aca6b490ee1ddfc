# Two JAX processes train one model. Add an accelerator, and each drives all the devices of its pod.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: jax
spec:
  image: example.org/jax:1  # JAX and train_jax.py
  command: [python, train_jax.py]
  replicas: 2
  launcher: {type: JAX}
