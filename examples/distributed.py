"""A guarded, monitored loop for the strategies under which stock `fit` fails.

Run it on each machine, with TF_CONFIG set. With "ps" tasks it uses ParameterServerStrategy, and otherwise
MultiWorkerMirroredStrategy. The last argument, "sum-kl" or "label-dp", picks the guard.
"""

import sys

import keras
import tensorflow as tf

import tf_labelguard as lg

STEPS, ROWS = 100, 512
cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver()
asynchronous = "ps" in cluster.cluster_spec().jobs

if not asynchronous:
    strategy = tf.distribute.MultiWorkerMirroredStrategy(cluster)
elif cluster.task_type == "chief":
    strategy = tf.distribute.ParameterServerStrategy(cluster)
else:
    lg.ops.active_path()  # Loads the C++ op, which the chief's graphs use.
    tf.distribute.Server(cluster.cluster_spec(), cluster.task_type, cluster.task_id).join()

with strategy.scope():
    x, ids = keras.Input([8]), keras.Input([], dtype="int64")
    cut, head = keras.layers.Dense(16, "tanh")(x), keras.layers.Dense(1)
    if sys.argv[-1] == "label-dp":
        # On a real cluster, copy one key file to every worker beforehand.
        model = keras.Model([x, ids], lg.LabelDP(head, epsilon=1, key_file="labels.key")(cut, ids=ids))
    else:
        model = keras.Model([x, ids], head(lg.SumKLNoise()(cut)))
    optimizer = keras.optimizers.SGD(0.3)
    optimizer.build(model.trainable_variables)
loss = lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=True))
monitor = lg.LeakageMonitor().attach(model)


def replica_step() -> tf.Tensor:
    names = tf.random.uniform([ROWS], maxval=2**62, dtype=tf.int64)
    features = tf.random.normal([ROWS, 8])
    with tf.GradientTape() as tape:
        value = loss(features[:, :1] > 0.5, model([features, names], training=True))
    optimizer.apply(tape.gradient(value, model.trainable_variables), model.trainable_variables)
    return value


@tf.function
def step() -> tf.Tensor:
    return strategy.reduce("SUM", strategy.run(replica_step), axis=None)


coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy) if asynchronous else None
for _ in range(STEPS):
    value = coordinator.schedule(step).fetch() if coordinator else step()
    monitor.step()
report = monitor.flush()
print(f"loss {float(value):.3f} batches {report.batches} norm {report.leaks['norm'].auc:.6f}")
