"""What every noise guard promises."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import roc_auc_score
from split import ROWS, WIDTH, Wire, bce, click_data, fit, head, received, split_model
from support import leaky_batch, norm_leak

import tf_labelguard as lg

GUARDS = {
    "sum-kl": lambda **options: lg.SumKLNoise(**options),
    "max-norm": lambda **options: lg.MaxNormAlignment(**options),
    "max-norm-positives": lambda **options: lg.MaxNormAlignment(align="positives", **options),
}
X, Y = click_data()


@pytest.fixture(params=GUARDS)
def make(request):
    return lambda **options: GUARDS[request.param](**{"seed": 0, **options})


def protected(gradients, labels=Y):
    # Max-norm reads up to P(|Z| < 1) = 0.68, when every positive is as long as the longest row. Sampling
    # error carries that past 0.8 less than once in a million times.
    return np.isfinite(gradients).all() and np.any(gradients) and norm_leak(gradients, labels) < 0.8


def send(guard, gradients, labels):
    cut = tf.zeros_like(gradients)
    with tf.GradientTape() as tape:
        tape.watch(cut)
        out = guard(cut, labels=labels)
    return tape.gradient(out, cut, tf.constant(gradients)).numpy()


def test_the_check_fails_on_a_broken_guard():
    model = split_model(lg.LeakageTap())
    fit(model, X, Y)
    assert norm_leak(received(model), Y) > 0.95
    assert not protected(received(model))


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({}, "native"),
        ({"run_eagerly": True}, "native"),
        ({"steps_per_execution": 2}, "native"),
        ({"jit_compile": True}, "portable"),
    ],
    ids=["graph", "eager", "steps_per_execution", "xla"],
)
def test_stock_fit(make, options, path):
    guard = make(seed=None)
    model = split_model(guard, **options)
    other_x, other_y = click_data(seed=1)
    fit(model, np.vstack([other_x, X]), np.vstack([other_y, Y]), validation_data=(X, Y))
    assert protected(received(model))
    assert guard.last_path == path


@pytest.mark.long
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision(make, policy, mixed_precision):
    mixed_precision(policy)
    model = split_model(make())
    fit(model, X, Y, epochs=3)
    assert protected(received(model))


@pytest.mark.long
@pytest.mark.parametrize(
    "weights", [{"class_weight": {0: 1, 1: 3}}, {"sample_weight": np.linspace(0, 2, ROWS)}]
)
def test_weights(make, weights):
    model = split_model(make())
    fit(model, X, Y, **weights)
    assert protected(received(model))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("explicit", [False, True])
def test_plain_loop_without_training_flag(make, compiled, explicit):
    keras.utils.set_random_seed(0)
    guard, top = make(), head()
    loss = keras.losses.BinaryCrossentropy(from_logits=True) if explicit else bce()
    top(tf.zeros([1, 8]))

    def step(x, y):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = loss(y, top(guard(x, labels=y) if explicit else guard(x)))
        return tape.gradient(value, x)

    step = tf.function(step) if compiled else step
    for seed in (1, 2):
        x, y = click_data(seed=seed)
        assert protected(step(tf.constant(x / 4), tf.constant(y)), y)


@pytest.mark.long
def test_subclassed_model_with_lookup_and_rank_3_cut(make):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.lookup = keras.layers.StringLookup(vocabulary=list("abc"))
            self.embed, self.wire, self.guard, self.top = keras.layers.Embedding(4, 4), Wire(), make(), head()

        def call(self, words):
            cut = self.guard(self.wire(self.embed(self.lookup(words))))
            return self.top(tf.reshape(cut, [-1, 12]))

    keras.utils.set_random_seed(0)
    model = Model()
    model.compile("adam", bce())
    words = np.random.default_rng(0).choice(list("abc"), (ROWS, 3))
    model.fit(tf.data.Dataset.from_tensor_slices((words, Y)).batch(ROWS), verbose=0, shuffle=False)
    assert protected(model.wire.received.numpy())


@pytest.mark.long
def test_layer_used_twice_on_a_model_with_two_outputs(make):
    keras.utils.set_random_seed(0)
    guard, inputs = make(), keras.Input([8])
    cuts = [guard(Wire(name=f"wire{n}")(keras.layers.Dense(n)(inputs))) for n in (WIDTH, 4)]
    joined = keras.layers.Concatenate()(cuts)
    model = keras.Model(inputs, {"dwell": head()(joined), "click": head()(joined)})
    model.compile("adam", {"dwell": "mse", "click": bce()}, loss_weights={"dwell": 1e-3, "click": 1})
    fit(model, X, {"dwell": X[:, :1], "click": Y})
    assert all(protected(model.get_layer(f"wire{n}").received.numpy()) for n in (WIDTH, 4))


@pytest.mark.long
def test_reloaded_model_is_still_protected(make, tmp_path):
    model = split_model(make())
    fit(model, X, Y)
    model.save(tmp_path / "model.keras")
    sent = []
    for _ in range(2):
        again = keras.saving.load_model(tmp_path / "model.keras")
        assert again.layers[3].get_config() == model.layers[3].get_config()
        fit(again, X, Y)
        sent.append(received(again))
        assert protected(sent[-1])
    assert not np.array_equal(*sent), "the seed must not be saved"


@pytest.mark.long
def test_export_has_no_guard_and_refuses_training(make, tmp_path):
    model = split_model(make(), wire=False)
    fit(model, X, Y)
    model.export(tmp_path / "export", verbose=False)
    assert b"Labelguard" not in (tmp_path / "export" / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path / "export"))
    assert len(loaded.signatures["serving_default"].structured_input_signature[1]) == 1
    np.testing.assert_allclose(loaded.serve(X), model(X), atol=1e-6)
    with pytest.raises(LookupError, match="traced for inference"), tf.GradientTape() as tape:
        tape.gradient(loaded.serve(X), loaded.trainable_variables)


@pytest.mark.long
def test_switched_off_trains_the_same_weights(make):
    weights = []
    for guard in (None, make(enabled=False)):
        model = split_model(guard, wire=False)
        fit(model, X, Y, batch_size=128)
        weights.append(np.concatenate([w.ravel() for w in model.get_weights()]))
    np.testing.assert_array_equal(*weights)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(("rows", "positives"), [(256, 0), (256, 1), (256, 256), (1, 0), (1, 1)])
def test_odd_batches_are_guarded(make, path, warm, rows, positives):
    guard = make(path=path)
    if warm:
        send(guard, *leaky_batch(256))
    g, y = leaky_batch(rows, positives=positives)
    sent = send(guard, g, y)
    assert np.isfinite(sent).all()
    assert (sent == g).all(1).sum() <= (rows > 1 and isinstance(guard, lg.MaxNormAlignment))


def test_overflow_spoils_one_step_only(make, path):
    guard, (g, y) = make(path=path), leaky_batch()
    send(guard, g, y)
    assert np.isnan(send(guard, np.where(np.arange(ROWS)[:, None] == 7, np.inf, g).astype("f"), y)).all()
    assert protected(send(guard, g, y), y)


def test_cut_whose_width_changes(make, path):
    guard = make(path=path)

    @tf.function(input_signature=[tf.TensorSpec([None, None, 4]), tf.TensorSpec([None])])
    def step(g, y):
        with tf.GradientTape() as tape:
            tape.watch(g)
            out = guard(g, labels=y)
        return tape.gradient(out, g, g)

    for width in (8, 12):
        g, y = leaky_batch(width=width)
        assert protected(step(g.reshape(ROWS, -1, 4), y), y)


class SendZeros(keras.layers.Layer):
    def call(self, x):
        return tf.stop_gradient(x) + 0 * x


@pytest.mark.parametrize("name", [*GUARDS, "zeros"])
def test_the_partner_learns_at_a_rate_of_one_in_a_thousand(name):
    """Only the partner can pick the one telling ID from 50, through a cut of 4 numbers."""
    rng = np.random.default_rng(0)
    ids = rng.integers(50, size=(600 * ROWS, 1))
    y = (rng.random(ids.shape) < np.where(ids == 7, 0.045, 0.0001)).astype(np.float32)
    keras.utils.set_random_seed(0)
    guard = SendZeros() if name == "zeros" else GUARDS[name](seed=0)
    embed = keras.layers.Embedding(50, 4, embeddings_initializer="zeros")
    last = keras.layers.Dense(1, bias_initializer=keras.initializers.Constant(-6.9))
    model = keras.Sequential([keras.Input([1], dtype="int32"), embed, keras.layers.Flatten(), guard, last])
    model.compile(keras.optimizers.Adam(0.01), bce())
    fit(model, ids, y)
    assert (roc_auc_score(y, model(ids)) > 0.85) == (name != "zeros")


def test_a_cut_beyond_the_limit_is_refused():
    with pytest.raises(ValueError, match="limit is 1,048,576"):
        lg.SumKLNoise()(keras.Input([1025, 1024]))
