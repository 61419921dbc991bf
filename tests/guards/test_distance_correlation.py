import keras
import numpy as np
import pytest
import tensorflow as tf
from scipy.spatial.distance import cdist
from split import bce, click_data, fit, received, split_model
from support import norm_leak

import tf_labelguard as lg
from tf_labelguard.ops import _distance_correlation

X, Y = click_data()


def by_definition(x, y):
    a, b = (d - d.mean(0) - d.mean(1)[:, None] + d.mean() for d in (cdist(x, x), cdist(y, y)))
    return (a * b).mean() / np.sqrt((a * a).mean() * (b * b).mean())


@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_it_equals_the_definition_at_any_scale(scale):
    value = _distance_correlation.squared(tf.constant(X * scale), np.hstack([1 - Y, Y]))
    assert float(value) == pytest.approx(by_definition(X, Y), rel=0.01)


@pytest.mark.parametrize(("rows", "blocks"), [(300, 1), (5000, 5)])
@pytest.mark.parametrize("jit", [False, True])
def test_a_large_batch_is_taken_in_blocks(rows, blocks, jit):
    x = np.random.default_rng(0).normal(size=(rows, 4)).astype("float32")
    y = np.eye(2, dtype="float32")[(x[:, 0] > 0.5).astype(int)]

    def value_and_gradient(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = function(x, y)
        return value, tape.gradient(value, x)

    def block_by_block(x, y):
        return sum(_distance_correlation.squared(x[i::blocks], y[i::blocks]) for i in range(blocks)) / blocks

    @tf.function(input_signature=[tf.TensorSpec([None, 4])], jit_compile=jit, autograph=False)
    def of_any_size(x):
        return value_and_gradient(_distance_correlation.squared, x)

    value, gradient = of_any_size(x)
    expected = np.mean([by_definition(x[i::blocks], y[i::blocks]) for i in range(blocks)])
    assert float(value) == pytest.approx(expected, rel=0.01)
    expected = value_and_gradient(block_by_block, tf.constant(x))[1].numpy()
    np.testing.assert_allclose(gradient, expected, atol=0.01 * np.abs(expected).max())


def test_one_class_and_equal_rows_give_a_finite_gradient():
    for x, y in ((tf.constant(X), 0 * Y), (tf.ones_like(X), Y)):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = _distance_correlation.penalty(x, np.hstack([1 - y, y]))
        assert np.isfinite(tape.gradient(value, x)).all()


@pytest.mark.long
@pytest.mark.parametrize("kind", ["sum-kl", "label-dp:3"])
def test_the_penalty_lowers_what_the_cut_tells(kind, key):
    def told(weight):
        keras.utils.set_random_seed(0)
        x, options = keras.Input([8], name="x"), {"distance_correlation": weight}
        cut = keras.layers.Dense(2, name="cut")(x)
        options |= {"seed": 0} if kind == "sum-kl" else {"ids": "id", "key_file": key}
        model = lg.protect(
            keras.Model({"x": x}, keras.layers.Dense(1)(cut)), cut="cut", guard=kind, **options
        )
        model.compile(keras.optimizers.Adam(0.03), bce())
        fit(model, {"x": X, "id": np.arange(len(X))}, Y, epochs=10, batch_size=256)
        return by_definition(keras.Model(x, cut)(X), Y)

    assert told(1.0) < told(0.0) / 3


@pytest.mark.long
def test_its_gradient_passes_through_the_guard():
    def sent(guard):
        model = split_model(guard)
        return fit(model, X, Y).history["loss"], received(model)

    (loss, plain), (same_loss, penalised) = (
        sent(lg.SumKLNoise(seed=0, noise_floor=64, distance_correlation=weight)) for weight in (0, 100)
    )
    assert loss == same_loss
    assert np.linalg.norm(penalised) > 10 * np.linalg.norm(plain)
    assert norm_leak(penalised, Y) < 0.6
    assert (
        norm_leak(sent(lg.SumKLNoise(power_scale=1e-9, noise_floor=0, distance_correlation=100))[1], Y) > 0.9
    )


def test_with_explicit_labels_it_joins_the_layers_losses():
    guard = lg.MaxNormAlignment(distance_correlation=2)
    guard = lg.MaxNormAlignment.from_config(guard.get_config())
    guard(tf.constant(X), labels=Y, training=True)
    assert float(sum(guard.losses)) == pytest.approx(2 * np.log(by_definition(X, Y)), rel=0.01)
