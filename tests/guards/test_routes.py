"""The routes around a bare layer: each is closed, or refused when the step is traced."""

import contextlib
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from split import bce, click_data, fit, head, split_model

import tf_labelguard as lg

X, Y = click_data()
PLAIN_LOSS = keras.losses.BinaryCrossentropy(from_logits=True)


def built_head(width=8):
    return keras.Sequential([keras.Input([width]), keras.layers.Dense(1)])


def test_a_cut_that_is_joined_with_own_features_and_also_reaches_the_loss():
    guard, top = lg.SumKLNoise(), built_head(10)

    @tf.function
    def step(cut, own):
        with tf.GradientTape() as tape:
            tape.watch(cut)
            loss = bce()(Y, top(tf.concat([guard(cut), own], 1)) + cut[:, :1])
        return tape.gradient(loss, cut)

    with pytest.raises(ValueError, match="around the guard"):
        step(X, X[:, :2])


def test_two_guarded_towers_on_one_shared_layer_are_no_route():
    x = keras.Input([8])
    shared = keras.layers.Dense(8)(x)
    towers = [lg.SumKLNoise()(keras.layers.Dense(4)(shared)) for _ in range(2)]
    model = keras.Model(x, head()(keras.layers.Concatenate()(towers)))
    model.compile("adam", bce())
    assert fit(model, X, Y, callbacks=[lg.LeakageMonitor()]).history["leak_auc/norm"][0] < 0.65


@pytest.mark.parametrize("is_partners", [True, False])
def test_a_wide_part_is_refused_if_it_reads_the_partners_input(is_partners):
    theirs, ours = keras.Input([8]), keras.Input([8])
    deep = head()(lg.SumKLNoise()(keras.layers.Dense(8)(theirs)))
    model = keras.Model(
        [theirs, ours],
        deep + keras.layers.Dense(1, name="wide")(theirs if is_partners else ours) + ours[:, :1],
    )
    model.compile("adam", bce())
    with pytest.raises(ValueError, match="/wide") if is_partners else contextlib.nullcontext():
        assert fit(model, [X, X], Y).history["loss"][0] > 0


def test_a_skip_connection_around_a_noise_guard_is_refused_and_a_second_label_is_named():
    x = keras.Input([8])
    cut = keras.layers.Dense(8)(x)
    guarded = lg.SumKLNoise()(cut)
    model = keras.Model(x, [head()(guarded) + cut[:, :1], head()(guarded)])
    model.compile("adam", [bce(), "mse"])
    with (
        pytest.warns(RuntimeWarning, match="stay exposed"),
        pytest.raises(ValueError, match="around the guard"),
    ):
        fit(model, X, [Y, Y])
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        fit(split_model(lg.SumKLNoise()), X, Y)


def test_max_norm_finds_a_skip_connection_without_any_labels():
    x = keras.Input([8])
    cut = keras.layers.Dense(8)(x)
    model = keras.Model(x, head()(lg.MaxNormAlignment()(cut)) + cut[:, :1])
    model.compile("adam", "mse")
    with pytest.raises(ValueError, match="around the guard"):
        fit(model, X, Y)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        fit(split_model(lg.MaxNormAlignment(), loss="mse"), X, Y)


class TwoDraws(lg.NoiseGuard):
    def perturb(self, gradients, labels):
        return gradients + self.normal_like(gradients) - self.normal_like(gradients)


@pytest.mark.parametrize(
    ("traced", "kind"),
    [*((each, lg.SumKLNoise) for each in ("nothing", "forward", "all")), ("forward", TwoDraws)],
)
def test_a_persistent_tape_gets_one_draw_of_noise(traced, kind):
    guard, top = kind(), built_head()

    def forward(cut):
        return top(guard(cut, labels=Y, training=True))

    def two_gradients(cut, forward, second_scale):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(cut)
            loss = PLAIN_LOSS(Y, forward(cut))
        return tape.gradient(loss, cut), tape.gradient(loss, cut, second_scale)

    forward = tf.function(forward) if traced == "forward" else forward
    run = tf.function(two_gradients) if traced == "all" else two_gradients
    first, again = run(tf.constant(X), forward, tf.constant(1.0))
    np.testing.assert_array_equal(first, again)
    assert (run(tf.constant(X), forward, tf.constant(1.0))[0] != first).numpy().all()
    if traced == "forward":  # Equal noise on two gradients could be subtracted.
        first, other = run(tf.constant(X), forward, tf.constant(2.0))
        assert abs(np.corrcoef(np.ravel(first), np.ravel(other))[0, 1]) < 0.5
    else:
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="two different gradients"):
            run(tf.constant(X), forward, tf.constant(2.0))


@pytest.mark.parametrize("vectorised", [False, True])
def test_a_jacobian_through_a_noise_guard_is_refused(vectorised):
    cut, top = tf.constant(X[:16]), built_head()
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(cut)
        losses = keras.losses.binary_crossentropy(Y[:16], top(lg.SumKLNoise()(cut, labels=Y[:16])), True)
    with pytest.raises(ValueError) as caught:
        tape.jacobian(losses, cut, experimental_use_pfor=vectorised)
    assert "one row at a time" in f"{caught.value} {caught.value.__cause__}"


@pytest.mark.long
def test_bad_labels_under_xla_raise_in_fit_and_at_a_check():
    with pytest.raises(tf.errors.InvalidArgumentError, match="0 or 1"):
        fit(split_model(lg.SumKLNoise(), jit_compile=True), X, 2 * Y - 1)
    guard = lg.SumKLNoise()

    @tf.function(jit_compile=True)
    def step(cut, labels):
        with tf.GradientTape() as tape:
            tape.watch(cut)
            outputs = guard(cut, labels=labels)
        return tape.gradient(outputs, cut)

    assert np.isnan(step(X, 2 * Y - 1)).all()
    with pytest.raises(tf.errors.InvalidArgumentError, match="0 or 1"):
        guard.check()
    guard.check()


@pytest.mark.parametrize("is_dropped", [True, False])
@pytest.mark.parametrize("kind", [lg.SumKLNoise, lg.MaxNormAlignment])
def test_a_guard_whose_result_is_dropped_is_refused(kind, is_dropped):
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.partner, self.guard, self.head = keras.layers.Dense(8), kind(), keras.layers.Dense(1)

        def call(self, x):
            cut = self.partner(x)
            guarded = self.guard(cut)
            return self.head(cut if is_dropped else guarded)

    model = Model()
    model.compile("adam", bce())
    with pytest.raises(ValueError, match="does not reach") if is_dropped else contextlib.nullcontext():
        assert fit(model, X, Y).history["loss"][0] > 0
