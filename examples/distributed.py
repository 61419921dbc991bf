"""A protected, monitored model under the strategies for which stock `fit` fails.

Run it on each machine, with TF_CONFIG set. With "ps" tasks it uses ParameterServerStrategy, and otherwise
MultiWorkerMirroredStrategy. The last argument names the guard, such as "label-dp", "pooled" or "sum-kl".
Only the chief, or the first worker, needs the key and its account.
"""

import sys

import keras
import numpy as np
import tensorflow as tf

import tf_labelguard as lg

STEPS, ROWS = 60, 1024
cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver()
asynchronous = "ps" in cluster.cluster_spec().jobs

if not asynchronous:
    strategy = tf.distribute.MultiWorkerMirroredStrategy(cluster)
elif cluster.task_type == "chief":
    strategy = tf.distribute.ParameterServerStrategy(cluster)
else:
    lg.ops.active_path()  # Loads the C++ op, which the chief's graphs use.
    tf.distribute.Server(cluster.cluster_spec(), cluster.task_type, cluster.task_id).join()

rng = np.random.default_rng(0)
ads = rng.integers(50, size=STEPS * ROWS)
features = {"ad": ads, "order": np.array([f"order-{n}" for n in range(len(ads))], object)}
labels = (rng.random(len(ads)) < np.where(ads < 15, 0.8, 0.03)).astype("float32")

with strategy.scope():
    ad = keras.Input([], dtype="int64", name="ad")
    model = keras.Model(ad, keras.layers.Dense(1)(keras.layers.Embedding(50, 16, name="tower")(ad)))
    model = lg.protect(model, cut="tower", guard=sys.argv[-1], ids="order", key_file="labels.key")
    model.compile(keras.optimizers.Adam(0.05), keras.losses.BinaryCrossentropy(from_logits=True))
    model.optimizer.build(model.trainable_variables)
model.prepare(features, labels)  # Pooled labels count all rows, so the chief must be given all.
monitor = lg.LeakageMonitor().attach(model)


def replica_step(batch: tuple[dict[str, tf.Tensor], tf.Tensor]) -> None:
    context = tf.distribute.get_replica_context()
    own_rows = slice(context.replica_id_in_sync_group, None, context.num_replicas_in_sync)
    model.train_step(tf.nest.map_structure(lambda column: column[own_rows], batch))


@tf.function
def step(batch: tuple[dict[str, tf.Tensor], tf.Tensor]) -> None:
    strategy.run(replica_step, args=(batch,))


coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy) if asynchronous else None
for rows in np.split(np.arange(len(ads)), STEPS):
    batch = tf.nest.map_structure(lambda column, rows=rows: tf.constant(column[rows]), (features, labels))
    if coordinator:
        coordinator.schedule(step, args=(batch,)).fetch()
    else:
        step(batch)
    monitor.step()

report, logits = monitor.flush(), np.asarray(model({"ad": ads}))[:, 0]
loss = np.mean(np.logaddexp(0, logits) - labels * logits)
print(f"loss {loss:.3f} batches {report.batches} epsilon {model.privacy_statement().epsilon}")
