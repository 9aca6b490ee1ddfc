# Two workers train one model with MultiWorkerMirroredStrategy.
# Add an accelerator, and each drives all the GPUs of its pod.
apiVersion: muster.dev/v1alpha1
kind: TrainingJob
metadata:
  name: tensorflow
spec:
  image: example.org/tensorflow:1  # TensorFlow and train_tensorflow.py
  command: [python, train_tensorflow.py]
  replicas: 2
  launcher: {type: TensorFlow}
