"""The routes around a bare layer: each is closed, refused, or warned of when the step is traced."""

import contextlib
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from split import Wire, bce, click_data, fit, head, received, split_model
from support import KERAS

import tf_labelguard as lg

X, Y = click_data()
PLAIN_LOSS = keras.losses.BinaryCrossentropy(from_logits=True)


def built_head(width=8):
    return keras.Sequential([keras.Input([width]), keras.layers.Dense(1)])


def test_a_cut_that_is_joined_with_own_features_and_also_feeds_a_wide_part():
    guard, wide = lg.LabelDP(built_head(10), epsilon=1), built_head()

    @tf.function
    def step(cut, own):
        with tf.GradientTape() as tape:
            tape.watch(cut)
            loss = bce()(Y, guard(tf.concat([cut, own], 1)) + wide(cut))
        return tape.gradient(loss, cut)

    with pytest.raises(ValueError, match="route around LabelDP"):
        step(X, X[:, :2])


@pytest.mark.parametrize("beside", ["wide", "calibration"])
def test_a_branch_beside_label_dp_gives_a_warning_and_a_layer_after_it_does_not(beside):
    x = keras.Input([8])
    logit = lg.LabelDP(built_head(), epsilon=1)(keras.layers.Dense(8)(x))
    model = keras.Model(
        x, logit + keras.layers.Dense(1)(x) if beside == "wide" else keras.layers.Dense(1)(logit)
    )
    model.compile("adam", bce())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, X, Y)
    assert any("branch beside LabelDP" in str(each.message) for each in caught) == (beside == "wide")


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


@pytest.mark.skipif(KERAS < (3, 13), reason="this Keras cannot fit a model that has no metrics")
def test_a_model_that_hides_its_metrics_cannot_stop_on_true_labels_even_in_a_later_fit():
    class Model(keras.Model):
        metrics = ()

        def __init__(self):
            super().__init__()
            self.partner, self.guard = keras.layers.Dense(8), lg.LabelDP(built_head(), epsilon=1)

        def call(self, x):
            return self.guard(self.partner(x))

    model = Model()
    model.compile("adam", bce())
    fit(model, X, Y, batch_size=256, epochs=2)
    assert model.guard.spent_epsilon == 2
    for callback in (keras.callbacks.EarlyStopping("loss", mode="min"), keras.callbacks.TerminateOnNaN()):
        with pytest.raises(ValueError, match=type(callback).__name__):
            fit(model, X, Y, callbacks=[callback])
    assert model.guard.spent_epsilon == 2


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="this Keras has none")
def test_global_clipping_inside_wrapping_optimizers():
    clipping = keras.optimizers.SGD(global_clipnorm=1)
    optimizer = keras.optimizers.LossScaleOptimizer(
        keras.optimizers.MultiOptimizer(lambda variable: clipping)
    )
    with pytest.raises(ValueError, match="global_clipnorm"):
        lg.LabelDP(built_head(), epsilon=1).attach(optimizer)


@pytest.mark.parametrize("traced", ["nothing", "forward", "all"])
def test_a_persistent_tape_gets_one_draw_of_noise(traced):
    guard, top = lg.SumKLNoise(), built_head()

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


def test_both_heads_get_the_padding_mask():
    history = np.random.default_rng(0).integers(1, 20, size=(len(Y), 6)) * (np.arange(6) < 2)
    items, sequence = keras.Input([6], dtype="int32"), keras.Input([6, 4])
    wire = Wire()
    wire.supports_masking = True
    cut = wire(keras.layers.Embedding(20, 4, mask_zero=True)(items))
    pooling = keras.Model(sequence, keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(sequence)))
    model = keras.Model(items, lg.LabelDP(pooling, epsilon=1)(cut))
    np.testing.assert_allclose(
        model.predict(history, verbose=0), keras.Model(items, pooling(cut))(history), atol=1e-6
    )
    model.compile("adam", bce())
    fit(model, history, Y)
    assert received(model)[:, :2].all() and not received(model)[:, 2:].any()


@pytest.mark.long
@pytest.mark.parametrize("way", ["fit", "party"])
def test_a_float16_head_with_an_activity_regulariser_trains(way, mixed_precision):
    mixed_precision("mixed_float16")
    top = keras.Sequential(
        [keras.Input([8]), keras.layers.Dense(4, activity_regularizer="l2"), keras.layers.Dense(1)]
    )
    guard, before = lg.LabelDP(top, epsilon=1), top.get_weights()[0]
    if way == "party":
        assert lg.ActiveParty(guard).train_step(X, Y).any()
    else:
        model = keras.Sequential([keras.Input([8]), keras.layers.Dense(8), guard])
        model.compile("adam", bce())
        fit(model, X, Y, batch_size=256)
    assert np.isfinite(top.get_weights()[0]).all() and (top.get_weights()[0] != before).any()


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
