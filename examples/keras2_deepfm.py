"""Guards DeepCTR's DeepFM. Run it with TF_USE_LEGACY_KERAS=1, which DeepCTR needs."""

import numpy as np
import tf_keras
from deepctr.feature_column import SparseFeat
from deepctr.layers import custom_objects
from deepctr.models import DeepFM

from tf_labelguard import keras2

rng = np.random.default_rng(0)
sizes = {"ad": 20, "site": 10, "device": 4}
x = {name: rng.integers(size, size=200_000) for name, size in sizes.items()}
y = rng.logistic(size=200_000) < sum(rng.normal(size=size)[x[name]] for name, size in sizes.items()) - 3

columns = [SparseFeat(name, size, embedding_dim=4) for name, size in sizes.items()]
deepfm = DeepFM(columns, columns, dnn_hidden_units=(16,))

# The partner holds `ad` and `site`. Each has one table for the FM and the DNN, and one for the linear part.
cut = [f"{part}sparse_emb_{name}" for name in ("ad", "site") for part in ("", "linear0")]
model = keras2.insert_guard(deepfm, keras2.SumKLNoise(sum_kl=0.16), cut=cut)
model.compile(
    tf_keras.optimizers.Adam(0.01),
    keras2.with_labels("binary_crossentropy"),
    metrics=[tf_keras.metrics.AUC(name="auc")],
)
monitor = keras2.LeakageMonitor()
history = model.fit(x, y, batch_size=2048, validation_split=0.1, callbacks=[monitor], verbose=0).history
print(f"validation AUC: {history['val_auc'][-1]:.3f}")
print(f"norm attack without the guard: {history['clean_auc/norm'][-1]:.3f}")
print(f"norm attack with it: {history['leak_auc/norm'][-1]:.3f}")

model.save("deepfm.h5")
model = tf_keras.models.load_model("deepfm.h5", custom_objects)
history = model.fit(x, y, batch_size=2048, callbacks=[keras2.LeakageMonitor()], verbose=0).history
print(f"norm attack after loading: {history['leak_auc/norm'][-1]:.3f}")
