"""Fits one weight with TensorFlow. Worker r pulls it towards r + 1, so the gang reaches the mean."""

import tensorflow as tf


def main() -> None:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    rank = strategy.cluster_resolver.task_id
    ranks = strategy.cluster_resolver.cluster_spec().num_tasks("worker")
    with strategy.scope():
        weight = tf.Variable(0.0, aggregation=tf.VariableAggregation.MEAN)

    def step() -> None:
        with tf.GradientTape() as tape:
            loss = tf.square(weight - (rank + 1))
        weight.assign_sub(0.25 * tape.gradient(loss, weight))

    everywhere = tf.function(lambda: strategy.run(step))
    for _ in range(20):
        everywhere()

    print(f"process {rank} of {ranks} reached {weight.numpy():.3f}")


if __name__ == "__main__":
    main()
