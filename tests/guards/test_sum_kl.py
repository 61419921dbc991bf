"""The default sumKL guard: its total over passes, and a noise level that shows no label."""

import itertools
import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from split import bce, click_data, fit, split_model
from support import folded_auc, leaky_batch, run_python

import tf_labelguard as lg

X, Y = click_data(256)
BATCHES = tf.data.Dataset.from_tensor_slices((X, Y)).batch(64)
LOGITS = keras.losses.BinaryCrossentropy(from_logits=True)


def spent(guard):
    return guard.privacy_statement().sum_kl


def sender(guard, width=16, jit=False):
    @tf.function(input_signature=[tf.TensorSpec([None, width]), tf.TensorSpec([None])], jit_compile=jit)
    def send(gradients, labels):
        with tf.GradientTape() as tape:
            tape.watch(gradients)
            outputs = guard(gradients, labels=labels)
        return tape.gradient(outputs, gradients, gradients)

    return lambda gradients, labels: send(np.float32(gradients), np.float32(labels)).numpy()


class Sums(keras.layers.Layer):
    """The partner's last layer, on [embedding, row numbers]. It adds up what each row receives."""

    def __init__(self, total, **kwargs):
        super().__init__(**kwargs)
        self.add = lambda rows, gradient: np.add.at(total, rows, gradient / gradient.std()) or np.int64(0)

    def compute_output_spec(self, inputs):
        return keras.KerasTensor(inputs[0].shape)

    def call(self, inputs):
        def backward(gradient):
            with tf.control_dependencies([tf.numpy_function(self.add, [inputs[1], gradient], tf.int64)]):
                return tf.identity(gradient)

        return tf.custom_gradient(lambda x: (tf.identity(x), backward))(inputs[0])


@pytest.mark.parametrize(
    ("route", "floor", "least", "most"),
    [("protect", None, 0.57, 0.66), ("bare", None, 0.57, 0.66), ("bare", 64, 0.72, 1)],
)
def test_a_partner_who_sums_eight_epochs_reads_no_more_than_the_name(route, floor, least, most):
    rng, rows = np.random.default_rng(0), 8192
    x, y, total = rng.normal(size=(rows, 8)), rng.random(rows) < 0.2, np.zeros((rows, 16))
    keras.utils.set_random_seed(0)
    row, features = keras.Input([], dtype="int64"), keras.Input([8])
    cut = Sums(total, name="cut")([keras.layers.Dense(16, "relu")(features), row])
    guard = lg.SumKLNoise(noise_floor=floor, seed=0)
    model = keras.Model([row, features], keras.layers.Dense(1)(guard(cut) if route == "bare" else cut))
    model = model if route == "bare" else lg.protect(model, cut="cut", guard=guard)
    model.compile("adam", bce())
    fit(model, [np.arange(rows), x], y, epochs=8, shuffle=True)
    assert least < folded_auc(y, total @ np.linalg.svd(total, full_matrices=False)[2][0]) < most
    statement = guard.privacy_statement()
    assert (statement.sum_kl, statement.max_auc) == pytest.approx((None, 1) if floor else (0.16, 0.68))


@pytest.fixture(scope="module")
def counted():
    """Fits one model again and again. Gives the sumKL of each pass, and what the fit added to the total."""
    guard, shares = lg.SumKLNoise(), []
    guard.add_observer(lambda crossing: tf.numpy_function(shares.append, [crossing.report[1]], []))
    model = split_model(guard, wire=False)

    def run(*data, **options):
        before, shares[:] = spent(guard), []
        model.fit(*data, verbose=0, shuffle=False, **options)
        (share,) = set(map(float, shares))
        return share, spent(guard) - before

    return run


@pytest.mark.parametrize(
    ("data", "options", "passes", "made"),
    [
        ((X, Y), {"epochs": 4, "batch_size": 64}, 4, 4),
        ((X, Y), {"epochs": 4, "batch_size": 64, "steps_per_epoch": 1}, 1, 1),
        ((X, Y), {"epochs": 5, "batch_size": 64, "steps_per_epoch": 2}, 3, 3),
        ((X, Y), {"epochs": 4, "batch_size": 64, "steps_per_epoch": 1, "validation_split": 0.5}, 2, 2),
        ((X, Y), {"epochs": 4, "batch_size": 64, "initial_epoch": 3}, 4, 1),
        ((BATCHES,), {"epochs": 2}, 2, 2),
        ((BATCHES.repeat(3).prefetch(1),), {"epochs": 2}, 6, 6),
        ((BATCHES.filter(lambda x, y: True),), {"epochs": 2}, 2, 2),
        ((BATCHES,), {"epochs": 8, "callbacks": [keras.callbacks.EarlyStopping("loss", 9)]}, 8, 2),
    ],
)
def test_fit_counts_passes_and_not_epochs(counted, data, options, passes, made):
    assert counted(*data, **options) == pytest.approx((0.16 / passes, 0.16 * made / passes))


UNCOUNTABLE = {
    "endless": BATCHES.repeat,
    "endless, cut short": lambda: BATCHES.repeat().take(8),
    "unknown size": lambda: BATCHES.filter(lambda x, y: True),
    "generator": lambda: (batch for batch in itertools.repeat((X, Y))),
}


@pytest.mark.parametrize("make", UNCOUNTABLE.values(), ids=UNCOUNTABLE)
def test_passes_that_cannot_be_counted_are_asked_for(make):
    model = split_model(None, wire=False)
    protected = lg.protect(model, cut="partner", guard="sum-kl")
    protected.compile("adam", LOGITS)
    with pytest.raises(ValueError, match="passes="):
        protected.fit(make(), steps_per_epoch=2, verbose=0, shuffle=False)
    assert spent(protected) == 0


@pytest.mark.parametrize(
    ("passes", "endless", "share"), [(8, True, 0.02), (8, False, 0.02), (1, False, 0.08)]
)
def test_given_passes_stand_unless_fit_counts_more(passes, endless, share):
    model, monitor = split_model(guard := lg.SumKLNoise(passes=passes), wire=False), lg.LeakageMonitor()
    data = BATCHES.repeat() if endless else BATCHES
    model.fit(data, epochs=2, steps_per_epoch=4, verbose=0, shuffle=False, callbacks=[monitor])
    assert (monitor.report.sum_kl, spent(guard)) == pytest.approx((share, 0.16 if endless else 2 * share))


def test_the_total_outlasts_a_file_earlier_weights_and_a_custom_loop(tmp_path):
    model = split_model(guard := lg.SumKLNoise(), wire=False)
    fit(model, X, Y, epochs=2)
    model.save_weights(tmp_path / "early.weights.h5")
    for _ in range(2):
        model.train_on_batch(X, Y)
    model.load_weights(tmp_path / "early.weights.h5")
    assert spent(guard) == pytest.approx(0.32)
    model.save(tmp_path / "model.keras")
    fit(again := keras.saving.load_model(tmp_path / "model.keras"), X, Y, epochs=2)
    assert spent(again.get_layer(guard.name)) == pytest.approx(0.48)


def test_a_partys_state_holds_its_plan_and_its_total():
    def party():
        return lg.ActiveParty(keras.Sequential([keras.Input([8]), keras.layers.Dense(1)]), guard="sum-kl")

    first, resumed, uncounted = party(), party(), party()
    first.guard.plan_passes(4)
    sent = first.train_step(X, Y)
    resumed.restore(state := first.state())
    assert resumed.guard.running_state().keys() == first.guard.running_state().keys()
    assert resumed.train_step(X, Y).std() == pytest.approx(first.train_step(X, Y).std(), rel=0.2)
    assert sent.std() == pytest.approx(2 * party().train_step(X, Y).std(), rel=0.2)
    assert spent(resumed) == pytest.approx(0.16)
    resumed.guard.plan_passes(2)
    assert spent(resumed) == pytest.approx(0.32)
    uncounted.restore({name: value for name, value in state.items() if name != "guard/passes"})
    assert (spent(uncounted), uncounted.privacy_statement().max_auc) == (None, 1)


@pytest.mark.parametrize("others", [0, 1])
@pytest.mark.parametrize("mode", ["native", "portable", "xla", "published"])
def test_the_noise_level_shows_no_label(mode, others):
    """The head is flat, or all rows but the target are alike. The published method is the control."""
    rng = np.random.default_rng(0)
    options = {"noise_floor": 64} if mode == "published" else {"path": "auto" if mode == "xla" else mode}
    guard = sender(lg.SumKLNoise(seed=0, **options), jit=mode == "xla")

    def send(embeddings, labels):
        is_target = (embeddings != 1).any(axis=1)
        jacobian = np.where(is_target[:, None], 10 * embeddings, others)
        return guard((np.where(is_target, 0, 0.5) - labels)[:, None] * jacobian, labels)

    batches = [(np.ones((128, 16)), rng.random(128) < 0.5) for _ in range(500)]
    leak = lg.attacks.crafted_leak("noise_level", send, batches)
    assert leak.auc > 0.95 if mode == "published" else leak.auc < 0.62


def test_a_batchs_own_labels_do_not_enter_its_noise(path):
    g, y = leaky_batch(256)
    sent = []
    for label in (0, 1):
        g[0], y[0] = 1e4 * label, label
        sent.append(sender(lg.SumKLNoise(seed=0, path=path))(g, y))
    np.testing.assert_array_equal(sent[0][1:], sent[1][1:])


@pytest.mark.parametrize("scale", [1e-12, 1, 2.0**15])
def test_the_noise_finds_the_gradients_scale_and_no_row_lies_beyond_its_share(path, scale):
    """With one seed, two runs differ by what one label can do, which the noise must cover."""
    runs = []
    for label in (0, 1):
        send = sender(lg.SumKLNoise(seed=0, path=path))
        for seed in range(40):
            g, y = leaky_batch(seed=seed)
            send(g * scale, y)
        g, y = leaky_batch()
        g[:8], y[:8] = (0.5 - label) * 1e6 * np.random.default_rng(0).normal(size=(8, 16)), label
        runs.append(send(g * scale, y) / scale)
    whitening = np.linalg.inv(np.cov(runs[0][8:].T))
    moves = (runs[1] - runs[0])[:8]
    assert np.einsum("ij,jk,ik->i", moves, whitening, moves).max() < 2.25 * 0.16 * 1.1
    gap = g[8:][y[8:] == 1].mean(0) - g[8:][y[8:] == 0].mean(0)
    assert 0.08 < gap @ whitening @ gap < 0.16


@pytest.mark.long
def test_only_max_norm_gives_a_notice():
    program = """
import warnings, numpy as np, tf_labelguard as lg
sum_kl, max_norm = lg.ops.sum_kl_noise, lg.ops.max_norm_noise
warnings.simplefilter("error")
for _ in range(2):
    sum_kl(np.eye(4), [0, 0, 1, 1])
    max_norm(np.eye(4))
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert (printed.stderr.count("noise level"), printed.stderr.count("only the norm attack")) == (0, 1)


@pytest.mark.parametrize("bad", [{"passes": 0}, {"passes": 2, "noise_floor": 0}])
def test_bad_passes_are_named(bad):
    with pytest.raises(ValueError, match="passes"):
        lg.SumKLNoise(**bad)


@pytest.mark.long
def test_each_replica_gives_a_pass_its_share_from_the_first_step_and_shows_no_label():
    code = """
import keras, numpy as np, tensorflow as tf, tf_labelguard as lg
from support import folded_auc
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2)
strategy, rng, shares = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), np.random.default_rng(0), []
with strategy.scope():
    guard = lg.SumKLNoise(seed=0)
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(4), guard, keras.layers.Dense(1)])
    model.compile("sgd", lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=True)))
guard.add_observer(lambda crossing: tf.numpy_function(shares.append, [crossing.report[1]], []))
model.fit(rng.normal(size=(128, 4)), np.float32(rng.random(128) < 0.5), batch_size=64, epochs=4, verbose=0)
print(max(shares), guard.privacy_statement().sum_kl)

def send(labels):  # Only the first replica's first row has a gradient.
    is_target = (tf.range(128) == 0) & (tf.distribute.get_replica_context().replica_id_in_sync_group == 0)
    g = tf.cast(is_target, tf.float32)[:, None] * (0.01 - labels[:, None]) * tf.ones(4)
    with tf.GradientTape() as tape:
        tape.watch(g)
        out = guard(g, labels=labels)
    return tf.math.log(tf.norm(tape.gradient(out, g, g)[1:]))
for guard in (lg.SumKLNoise(seed=0), lg.SumKLNoise(seed=0, noise_floor=64)):
    run = tf.function(lambda labels: strategy.run(send, (labels,)).values)
    labels = np.float32(rng.random((600, 128)) < 0.5)
    changes = np.diff([run(tf.constant(y)) for y in labels], axis=0).T
    print(max(folded_auc(y, change) for change in changes for y in (labels[1:, 0], labels[:-1, 0])))"""
    share, total, level, control = map(float, run_python(code, PYTHONPATH=os.pathsep.join(sys.path)).split())
    assert (share, total) == pytest.approx((0.04, 0.16))
    assert level < 0.62 < 0.8 < control


@pytest.mark.parametrize("wrap", [lambda function: function, tf.function], ids=["eager", "traced"])
def test_several_calls_of_one_layer_in_a_step_share_its_total(wrap):
    """Four towers cross through one layer, and the partner adds up what they receive."""
    rng, guard, loss = np.random.default_rng(0), lg.SumKLNoise(seed=0), bce()

    @wrap
    def step(labels):
        towers = [tf.zeros([1024, 1]) for _ in range(4)]
        with tf.GradientTape() as tape:
            tape.watch(towers)
            value = loss(labels, tf.add_n([guard(tower) for tower in towers]))
        return tf.add_n(tape.gradient(value, towers))

    labels = (rng.random((30, 1024, 1)) < 0.5).astype(np.float32)
    sent = np.array([step(tf.constant(batch)) for batch in labels])
    assert 0.57 < folded_auc(labels[15:].ravel(), sent[15:].ravel()) < 0.66
