"""How labels reach a guard, and what happens when they cannot."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from split import Wire, bce, click_data, fit, head, received, split_model
from support import norm_leak

import tf_labelguard as lg

X, Y = click_data()
X2, Y2 = click_data(seed=1)


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"jit_compile": True}])
def test_missing_labels_name_the_cure(options):
    model = split_model(lg.SumKLNoise(), loss="mse", **options)
    with pytest.raises(ValueError, match="with_labels"):
        fit(model, X, Y)
    assert not received(model).any()


def test_max_norm_needs_no_labels():
    model = split_model(lg.MaxNormAlignment(seed=0), loss=keras.losses.BinaryCrossentropy(from_logits=True))
    fit(model, X, Y)
    assert norm_leak(received(model), Y) < 0.6


def test_bad_labels_stop_fit_and_are_not_printed():
    with pytest.raises(tf.errors.InvalidArgumentError, match="0 or 1") as caught:
        fit(split_model(lg.SumKLNoise()), X, Y * 0.8125)
    assert "0.8125" not in str(caught.value)


@pytest.mark.parametrize(
    ("loss", "outputs", "activation", "labels"),
    [
        ("binary_crossentropy", 1, "sigmoid", Y[:, 0]),
        (keras.losses.binary_crossentropy, 1, "sigmoid", Y > 0),
        ("sparse_categorical_crossentropy", 2, "softmax", Y.astype(int)),
        (keras.losses.CategoricalCrossentropy(from_logits=True), 2, None, np.hstack([1 - Y, Y])),
    ],
)
def test_any_loss_keeps_its_value_and_gives_algorithm_5_its_predictions(loss, outputs, activation, labels):
    keras.utils.set_random_seed(0)
    guard = lg.MaxNormAlignment(align="positives", seed=0)
    model = keras.Sequential(
        [
            keras.Input([8]),
            keras.layers.Dense(8),
            Wire(),
            guard,
            head(outputs),
            keras.layers.Activation(activation),
        ]
    )
    model.compile("sgd", loss)
    plain = model.evaluate(X, labels, batch_size=len(X), verbose=0)
    out = model(X).numpy()
    p = tf.nn.softmax(out).numpy()[:, 1] if activation is None else out[:, -1]
    model.compile("sgd", lg.with_labels(loss))
    crossings = []
    guard._runtime.observers.append(crossings.append)
    model.run_eagerly = True
    assert fit(model, X, labels).history["loss"][0] == pytest.approx(plain, rel=1e-5)
    size = np.abs(p - Y[:, 0])
    unchanged = (received(model) == crossings[0].clean.numpy()).all(1)
    np.testing.assert_array_equal(unchanged, size >= size[Y[:, 0] == 1].max())


def test_two_forward_passes_then_two_losses_are_refused():
    model, loss = split_model(lg.SumKLNoise()), bce()
    with tf.GradientTape() as tape:
        first, second = model(X), model(X2)
        total = loss(Y, first) + loss(Y2, second)
    with pytest.raises(ValueError, match="cannot tell"):
        tape.gradient(total, model.trainable_variables)


def test_a_pipelined_loop_is_refused():
    model, loss = split_model(lg.SumKLNoise()), bce()
    tapes = [tf.GradientTape() for _ in range(3)]
    outputs = []
    with pytest.raises(ValueError, match="cannot tell"):
        for step in range(3):
            with tapes[step]:
                outputs.append(model(X))
            if step:
                with tapes[step - 1]:
                    value = loss(Y.copy(), outputs[step - 1])
                tapes[step - 1].gradient(value, model.trainable_variables)


def test_each_forward_pass_followed_by_its_loss_pairs_rightly():
    guard, crossings = lg.SumKLNoise(), []
    guard._runtime.observers.append(crossings.append)
    model, loss = split_model(guard), bce()
    with tf.GradientTape() as tape:
        total = loss(Y, model(X)) + loss(Y2, model(X2))
    loss(Y2, model(X))  # Validation in between.
    tape.gradient(total, model.trainable_variables)
    assert [norm_leak(c.clean, c.labels.numpy()) > 0.95 for c in crossings] == [True, True]


def test_two_wrapped_losses_are_refused():
    inputs = keras.Input([8])
    cut = lg.SumKLNoise()(keras.layers.Dense(4)(inputs))
    model = keras.Model(inputs, [head()(cut), head()(cut)])
    model.compile("adam", [bce(), bce()])
    with pytest.raises(ValueError, match="one label to protect"):
        fit(model, X, [Y, Y2])


@pytest.mark.parametrize("traced_for_inference", [False, True])
def test_a_forward_pass_in_its_own_function_fails_closed(traced_for_inference):
    model = split_model(lg.SumKLNoise(), wire=False)
    forward = tf.function(lambda x: model(x))
    if traced_for_inference:
        forward(X)
    with pytest.raises((ValueError, LookupError), match=r"same tf\.function|traced for inference"):
        with tf.GradientTape() as tape:
            value = bce()(Y, forward(X))
        tape.gradient(value, model.trainable_variables)


def test_labels_as_a_model_input():
    keras.utils.set_random_seed(0)
    x, y = keras.Input([8]), keras.Input([1])
    model = keras.Model([x, y], head()(lg.SumKLNoise(seed=0)(Wire()(keras.layers.Dense(8)(x)), labels=y)))
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    fit(model, [X, Y], Y)
    assert norm_leak(received(model), Y) < 0.6


@pytest.mark.parametrize(
    "bad",
    [
        {"sum_kl": 0},
        {"sum_kl": 1, "error_bound": 0.4},
        {"error_bound": 0.5},
        {"noise_floor": -1},
        {"path": "gpu"},
        {"enabled": None},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        lg.SumKLNoise(**bad)


def test_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="Upgrade"):
        lg.SumKLNoise.from_config({**lg.SumKLNoise().get_config(), "format": 2})
