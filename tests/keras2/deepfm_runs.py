"""Trains DeepCTR's DeepFM, and attacks what each of the partner's tables receives.

    python tests/keras2/deepfm_runs.py [--seeds N] [SETUP ...]

It prints a line of JSON for each run. It needs a process of its own, because DeepCTR needs
TF_USE_LEGACY_KERAS=1 before TensorFlow is imported. The tap and the attacks use nothing of tf_labelguard.
"""

import argparse
import json
import os
import tempfile
import threading
import warnings
from pathlib import Path
from unittest import mock

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
from scipy.stats import rankdata

from tf_labelguard import keras2
from tf_labelguard.privacy._opening import create_throwaway_key

# Importing DeepCTR starts a thread that asks PyPI for its newest version.
with mock.patch.object(threading.Thread, "start") as start:
    import deepctr
assert start.call_count == 1, f"DeepCTR {deepctr.__version__} checks its version in another way."

from deepctr.feature_column import DenseFeat, SparseFeat  # noqa: E402
from deepctr.models import DeepFM  # noqa: E402

BATCH, STEPS, TEST_ROWS = 2048, 128, 16_384
SIZES = {"ad": 20, "site": 10, "device": 4}
CUT = [f"{part}sparse_emb_{column}" for part in ("", "linear0") for column in ("ad", "site")]


def clicks(rows, seed):
    """The partner's `ad` and `site` hold most of the signal. `device` and `price` are ours."""
    rng, fixed = np.random.default_rng(seed), np.random.default_rng(0)
    x = {name: rng.integers(size, size=rows) for name, size in SIZES.items()}
    x["price"] = rng.normal(size=rows).astype("float32")
    scales = {"ad": 1.0, "site": 0.7, "device": 0.3}
    logit = sum(scales[name] * fixed.normal(size=size)[x[name]] for name, size in SIZES.items())
    return x, np.float32(rng.logistic(size=rows) < logit + 0.3 * x["price"] - 2.5)


def auc(labels, scores):
    positives = labels.sum()
    wins = rankdata(scores)[labels == 1].sum() - positives * (positives + 1) / 2
    return float(wins / (positives * (len(labels) - positives)))


class Tap(tf.keras.callbacks.Callback):
    """Keeps every gradient that reaches one of the partner's tables."""

    def __init__(self, model):
        super().__init__()
        self.latest, self.steps = {}, []
        tables = [layer for layer in model.layers if layer.name.endswith(("emb_ad", "emb_site"))]
        assert sorted(layer.name for layer in tables) == sorted(CUT)
        for layer in tables:
            self.latest[layer.name] = tf.Variable(tf.zeros([BATCH, layer.output_dim]))
            layer.call = self._tapped(layer.call, self.latest[layer.name])

    @staticmethod
    def _tapped(call, latest):
        def backward(gradient):
            latest.assign(tf.reshape(gradient, latest.shape))
            return gradient

        @tf.autograph.experimental.do_not_convert
        def tapped(inputs):
            return tf.custom_gradient(lambda x: (tf.identity(x), backward))(call(inputs))

        return lambda inputs: tapped(inputs)

    def on_train_batch_end(self, batch, logs=None):
        self.steps.append({name: latest.numpy() for name, latest in self.latest.items()})

    def leaks(self, labels):
        """Each attack's mean AUC over all steps, on the tensor where it does best, or on all joined."""
        found = {"norm": [], "direction": []}
        for names in [*([name] for name in CUT), CUT]:
            norm, direction = [], []
            for step, y in zip(self.steps, labels.reshape(STEPS, BATCH), strict=True):
                rows = np.hstack([step[name] for name in names]).astype("float64")
                norm.append(auc(y, np.linalg.norm(rows, axis=1)))
                # The partner knows the labels of the first half of each batch.
                (known, rest), (y_known, y_rest) = np.split(rows, 2), np.split(y, 2)
                gap = known[y_known == 1].mean(0) - known[y_known == 0].mean(0)
                direction.append(auc(y_rest, rest @ gap))
            found["norm"].append(max(np.mean(norm), 1 - np.mean(norm)))
            found["direction"].append(np.mean(direction))
        return {attack: round(float(max(figures)), 4) for attack, figures in found.items()}


def sabotaged(layer, change):
    """The guard does all its work, and then sends `change(clean gradient)`."""
    perturb = layer.guard._perturb
    layer.guard._perturb = lambda rows, *more: type(done := perturb(rows, *more))(change(rows), *[*done][1:])
    return layer


def run(setup, seed, folder):
    tf.keras.utils.set_random_seed(seed)
    columns = [*(SparseFeat(name, size, 4) for name, size in SIZES.items()), DenseFeat("price", 1)]
    model = plain = DeepFM(columns, columns, dnn_hidden_units=(16,), seed=seed)
    (x, y), (test_x, test_y) = clicks(BATCH * STEPS, 1 + seed), clicks(TEST_ROWS, 1000)
    guards = {
        "sum-kl": lambda: keras2.SumKLNoise(seed=seed),
        "sum-kl-xla": lambda: keras2.SumKLNoise(seed=seed),
        "max-norm": lambda: keras2.MaxNormAlignment(seed=seed),
        "broken": lambda: sabotaged(keras2.SumKLNoise(seed=seed), tf.identity),
        "zeros": lambda: sabotaged(keras2.SumKLNoise(seed=seed), tf.zeros_like),
    }
    loss, labels, result = keras2.with_labels("binary_crossentropy"), y, {"setup": setup, "seed": seed}
    if setup in guards:
        model = keras2.insert_guard(plain, guards[setup](), cut=CUT)
    elif setup == "dnn-only":
        try:
            keras2.insert_guard(plain, keras2.SumKLNoise(), cut=CUT[:2])
        except ValueError as error:
            result["refusal"] = str(error)
        dnn = next(layer for layer in plain.layers if layer.name.startswith("dnn"))
        guard, call = keras2.SumKLNoise(seed=seed), dnn.call
        dnn.call = lambda inputs, training=None: call(guard(inputs), training=training)
    elif setup == "randomised":
        key = folder / "labels.key"
        create_throwaway_key(key, seed)
        randomize = keras2.randomize_labels(epsilon=1, ids="id", key_file=key)
        labels = randomize({"id": tf.range(len(y), dtype=tf.int64)}, tf.constant(y))[1].numpy()
        loss = keras2.DebiasedCrossentropy(epsilon=1)
    else:
        assert setup == "none"
        loss = "binary_crossentropy"

    model.compile(tf.keras.optimizers.legacy.Adam(0.01), loss, jit_compile=setup.endswith("xla"))
    tap = Tap(model)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.fit(x, labels, batch_size=BATCH, shuffle=False, verbose=0, callbacks=[tap])
    except ValueError as error:
        if setup != "dnn-only":
            raise
        return result | {"refusal of fit": str(error)}
    result["warnings"] = sorted({str(each.message) for each in caught if each.category is RuntimeWarning})
    predictions = plain({name: column[:, None] for name, column in test_x.items()}).numpy()[:, 0]
    result |= {"auc": round(auc(test_y, predictions), 4), **tap.leaks(y)}
    return result | {"rate": round(float(test_y.mean()), 4), "predicted": round(float(predictions.mean()), 4)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("setups", nargs="*", default=["none", "max-norm", "sum-kl", "randomised", "zeros"])
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    for setup in arguments.setups:
        for seed in range(arguments.seeds):
            tf.keras.backend.clear_session()
            with tempfile.TemporaryDirectory() as folder:
                print(json.dumps(run(setup, seed, Path(folder))), flush=True)
