"""Whatever happens to a guard, the reports that a partner can tell apart cost no more than it states."""

import contextlib
import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from split import Wire, bce

import tf_labelguard as lg

# Two independent draws agree on a block's 64 steady rows less than once in 10^13 times.
BLOCKS, BLOCK, STEADY = 2, 128, 64
IDS = np.arange(BLOCKS * BLOCK)


class Partner(keras.callbacks.Callback):
    """Reads the reports from each gradient, and may cut `fit` short."""

    def __init__(self, history, stop_after):
        super().__init__()
        self.history, self.left = history, stop_after

    def on_train_batch_end(self, batch, logs=None):
        self.history.read_gradient(batch % BLOCKS)
        self.left -= 1
        if not self.left:
            raise KeyboardInterrupt


class History(RuleBasedStateMachine):
    @initialize(keyed=st.booleans(), jit=st.booleans())
    def begin(self, keyed, jit):
        self.temporary = tempfile.TemporaryDirectory()
        self.folder, self.keyed, self.saved = Path(self.temporary.name), keyed, []
        self.labels = (IDS % 4 == 0).astype("float32")[:, None]
        self.seen = [{} for _ in range(BLOCKS)]
        self.build(jit, revision=0)

    def build(self, jit, revision):
        x, ids = keras.Input([1]), keras.Input([], dtype="int64")
        head = keras.layers.Dense(1, kernel_initializer="ones")
        keyed = {"key_file": self.folder / "key", "revision": revision} if self.keyed else {}
        self.guard = lg.LabelDP(head, epsilon=1, **keyed)
        cut = Wire()(keras.layers.Dense(1)(x))
        self.model = (
            keras.Model([x, ids], self.guard(cut, ids=ids)) if self.keyed else keras.Model(x, self.guard(cut))
        )
        self.model.compile(keras.optimizers.SGD(0.0), bce(), jit_compile=jit)
        self.model.optimizer.build(self.model.trainable_variables)

    def features(self, rows=slice(None)):
        x = np.zeros((len(IDS), 1), "float32")[rows]
        return (x, IDS[rows]) if self.keyed else x

    def read_gradient(self, block):
        reports = self.model.get_layer("wire").received.numpy()[:BLOCK, 0] < 0
        # The steady rows tell one draw from another. Within a draw, a changed report proves a changed label.
        earlier = self.seen[block].setdefault(reports[:STEADY].tobytes(), reports)
        assert (reports == earlier).all()

    @rule(
        epochs=st.integers(1, 2),
        repeats=st.integers(1, 2),
        stop_after=st.integers(0, 3),
        backup=st.booleans(),
    )
    def fit(self, epochs, repeats, stop_after, backup):
        callbacks = [
            Partner(self, stop_after),
            *[keras.callbacks.BackupAndRestore(self.folder / "backup")] * backup,
        ]
        options = {"epochs": epochs, "callbacks": callbacks, "verbose": 0, "shuffle": False}
        with contextlib.suppress(KeyboardInterrupt):
            if self.keyed:
                rows = tf.data.Dataset.from_tensor_slices((self.features(), self.labels))
                self.model.fit(rows.repeat(repeats).batch(BLOCK), **options)
            else:
                self.model.fit(self.features(), self.labels, batch_size=BLOCK, **options)

    @rule(block=st.integers(0, BLOCKS - 1))
    def repeat_a_batch(self, block):
        rows = slice(block * BLOCK, (block + 1) * BLOCK)
        self.model.train_on_batch(self.features(rows), self.labels[rows])
        self.read_gradient(block)

    @rule(seed=st.integers(0, 99))
    def convert_late(self, seed):
        late = (np.random.default_rng(seed).random(len(IDS)) < 0.3) & (IDS % BLOCK >= STEADY)
        self.labels[late] = 1

    @rule()
    def save(self):
        self.saved.append(self.folder / f"{len(self.saved)}.weights.h5")
        self.model.save_weights(self.saved[-1])

    @precondition(lambda self: self.saved)
    @rule(which=st.integers(0, 9))
    def restore(self, which):
        self.model.load_weights(self.saved[which % len(self.saved)])

    @rule(jit=st.booleans(), revision=st.integers(0, 1), resume=st.booleans())
    def restart(self, jit, revision, resume):
        """Without a key, only the weights can carry the total to another process."""
        self.save()
        self.build(jit, revision)
        if resume or not self.keyed:
            self.model.load_weights(self.saved[-1])

    @invariant()
    def every_draw_is_paid_for(self):
        assert max(map(len, self.seen)) <= self.guard.spent_epsilon + 1e-9


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
class TestHistory(History.TestCase):
    settings = settings(
        max_examples=12,
        stateful_step_count=14,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
