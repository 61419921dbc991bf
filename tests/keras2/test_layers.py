"""The Keras 2 guards add the Keras 3 guards' noise, and fail closed as they do."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import TESTS, norm_leak, run_python

import tf_labelguard as lg
from tf_labelguard import keras2

ROWS, WIDTH = 1024, 8
X = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype("float32")
Y = (np.random.default_rng(1).random((ROWS, 1)) < 0.12).astype("float32")
Dense = tf_keras.layers.Dense


class Wire(tf_keras.layers.Layer):
    """Sits below the guard, and keeps the latest gradient of `ROWS` rows."""

    def build(self, shape):
        self.received = tf.Variable(tf.zeros([ROWS, shape[1]]), trainable=False)

    def call(self, x):
        def backward(gradient):
            self.received.assign(tf.cast(gradient, tf.float32))
            return gradient

        return tf.custom_gradient(lambda x: (tf.identity(x), backward))(x)


def bce():
    return keras2.with_labels(tf_keras.losses.BinaryCrossentropy(from_logits=True))


def top():
    return Dense(1, bias_initializer=tf_keras.initializers.Constant(-2))


def guarded_model(guard, *, wire=False, **options):
    tf_keras.utils.set_random_seed(0)
    below = [tf_keras.Input([WIDTH]), Dense(WIDTH, "tanh"), *([Wire(name="wire")] if wire else [])]
    model = tf_keras.Sequential([*below, guard, top()])
    model.compile(**{"optimizer": "sgd", "loss": bce(), **options})
    return model


def fit(model, x=X, y=Y, **options):
    return model.fit(x, y, **{"batch_size": ROWS, "shuffle": False, "verbose": 0, **options}).history


def sent(forward, loss, x=X, y=Y):
    """The gradient at the input, from an eager loop that never passes `training`."""
    x = tf.nest.map_structure(tf.constant, x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = loss(y, forward(x))
    return tape.gradient(value, x)


def logit(cut):
    return tf.reduce_sum(cut, 1, keepdims=True) / 8 - 2


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SumKLNoise", {"sum_kl": 0.3}),
        ("SumKLNoise", {"distance_correlation": 0.1}),
        ("MaxNormAlignment", {}),
        ("MaxNormAlignment", {"align": "positives"}),
    ],
)
def test_several_tensors_get_the_noise_that_keras_3_gives_their_joined_rows(name, settings):
    old, new = getattr(keras2, name)(seed=0, **settings), getattr(lg, name)(seed=0, **settings)
    expected = sent(lambda x: logit(new(x)), lg.with_labels(keras.losses.BinaryCrossentropy(True)))

    def forward(parts):
        parts = old(parts)
        return logit(tf.concat([parts["a"], tf.reshape(parts["b"], [ROWS, 6])], 1))

    found = sent(forward, bce(), {"a": X[:, :2], "b": X[:, 2:].reshape(ROWS, 2, 3)})
    found = np.hstack([found["a"], np.reshape(found["b"], [ROWS, 6])])
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())
    assert norm_leak(found, Y) < 0.9 < norm_leak(sent(logit, bce().loss), Y)


@pytest.mark.parametrize(
    ("options", "path"),
    [
        ({}, "native"),
        pytest.param({"jit_compile": True}, "portable", marks=pytest.mark.long),
        ({"run_eagerly": True}, "native"),
        pytest.param({"steps_per_execution": 2}, "native", marks=pytest.mark.long),
    ],
)
def test_fit_hides_the_labels_and_the_monitor_agrees_with_the_wire(options, path):
    model = guarded_model(guard := keras2.SumKLNoise(seed=0), wire=True, **options)
    history = fit(model, callbacks=[keras2.LeakageMonitor(attacks=["norm"])])
    leak = norm_leak(model.get_layer("wire").received, Y)
    assert leak < 0.6 and history["clean_auc/norm"][0] > 0.95
    assert history["leak_auc/norm"][0] == pytest.approx(leak, abs=1e-3)
    assert guard.guard.last_path == path


@pytest.mark.parametrize("options", [{"epochs": 4}, {"epochs": 8, "batch_size": 256, "steps_per_epoch": 2}])
def test_fit_gives_each_pass_its_share_and_a_file_keeps_the_total(options, tmp_path):
    model = guarded_model(guard := keras2.SumKLNoise(name="guard"))
    history = fit(model, **options, callbacks=[keras2.LeakageMonitor(attacks=["norm"])])
    assert history["guard/sum_kl"] == pytest.approx([0.04] * options["epochs"])
    assert guard.privacy_statement().sum_kl == pytest.approx(0.16)
    model.save(tmp_path / "model.keras")
    fit(again := tf_keras.models.load_model(tmp_path / "model.keras"), epochs=2)
    assert again.get_layer("guard").privacy_statement().sum_kl == pytest.approx(0.32)
    with pytest.raises(ValueError, match="passes="):
        again.fit(tf.data.Dataset.from_tensors((X, Y)).repeat(), steps_per_epoch=2, verbose=0)


def test_a_budget_stops_an_unguarded_run():
    monitor = keras2.LeakageMonitor(budget=0.7, on_breach="stop", attacks=["norm"])
    with pytest.warns(RuntimeWarning, match="Training stops"):
        history = fit(guarded_model(keras2.LeakageTap()), epochs=20, callbacks=[monitor])
    assert len(history["loss"]) < 5 and monitor.breach
    with pytest.raises(ValueError, match="found no cut"):
        monitor.attach(Dense(1))


def test_a_subclassed_model_that_omits_training_is_guarded_in_a_traced_loop():
    class Subclassed(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.guard = keras2.SumKLNoise(seed=0)

        def call(self, x):
            return logit(self.guard(x))

    model = Subclassed()
    monitor = keras2.LeakageMonitor(attacks=["norm"]).attach(model)
    assert norm_leak(tf.function(lambda: sent(model, bce()))(), Y) < 0.6
    monitor.step()
    assert monitor.flush().clean_norm_auc > 0.95
    np.testing.assert_array_equal(model(X), logit(X))


def test_without_a_wrapped_loss_no_step_is_taken():
    model = guarded_model(keras2.SumKLNoise(), loss="mse")
    before = model.get_weights()
    with pytest.raises(ValueError, match=r"lg\.keras2\.with_labels"):
        fit(model)
    np.testing.assert_equal(model.get_weights(), before)


def test_labels_in_the_call_put_the_penalty_among_the_layers_losses():
    guard = keras2.SumKLNoise(distance_correlation=1.0, seed=0)
    for _ in range(2):
        found = sent(lambda x: logit(guard(x, labels=Y)), tf_keras.losses.BinaryCrossentropy(True))
        assert len(guard.losses) == 1 and norm_leak(found, Y) < 0.6


@pytest.mark.parametrize("labels", [[0] * 64, [1] * 64, [1], [0] * 63 + [1]])
def test_an_odd_batch_gets_noise(labels):
    guard, y = keras2.SumKLNoise(seed=0), np.float32(labels)[:, None]
    clean = sent(logit, bce().loss, X[: len(y)], y).numpy()
    noise = sent(lambda x: logit(guard(x)), bce(), X[: len(y)], y).numpy() - clean
    assert np.isfinite(noise).all() and np.square(noise).mean() > np.square(clean).mean()


@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.long)])
def test_bad_labels_raise_even_in_a_fit_of_one_step(jit_compile):
    guard = keras2.MaxNormAlignment(align="positives")
    with pytest.raises(tf.errors.InvalidArgumentError, match="0 or 1"):
        fit(guarded_model(guard, jit_compile=jit_compile), y=2 * Y - 1)


def test_bad_settings_and_cuts_are_refused():
    with pytest.raises(ValueError, match="sum_kl must be"):
        keras2.SumKLNoise(sum_kl=-1)
    with pytest.raises(ValueError, match="sumkl"):
        keras2.SumKLNoise(sumkl=1)
    with pytest.raises(ValueError, match="dense float"):
        keras2.SumKLNoise()([tf.ones([2, 2]), tf.ones([2, 2], tf.int32)])
    with pytest.raises(ValueError, match="Narrow it"):
        keras2.SumKLNoise()([tf_keras.Input([2**20]), tf_keras.Input([1])])


def test_masks_and_types_pass_through():
    items = tf_keras.Input([3], dtype="int32")
    cut = [tf_keras.layers.Embedding(4, 2, mask_zero=True)(items), tf.cast(items, tf.float16)]
    sequence, half = keras2.SumKLNoise()(cut)
    pool, rows = tf_keras.layers.GlobalAveragePooling1D(), np.array([[1, 2, 0]])
    guarded, plain = tf_keras.Model(items, [pool(sequence), pool(cut[0])])(rows)
    np.testing.assert_array_equal(guarded, plain)
    assert half.dtype == tf.float16


@pytest.mark.parametrize("loss", ["binary_crossentropy", tf_keras.losses.BinaryCrossentropy(reduction="sum")])
def test_the_wrapped_loss_keeps_its_value_under_weights(loss):
    weights, predictions = np.linspace(0, 2, ROWS, dtype="float32"), tf.sigmoid(X[:, :1])
    plain = tf_keras.losses.BinaryCrossentropy() if isinstance(loss, str) else loss
    expected = plain(Y, predictions, weights).numpy()
    assert keras2.with_labels(loss)(Y, predictions, weights).numpy() == pytest.approx(expected)


def beside(kind, guard):
    """A model with a branch beside the guard, and its data."""
    theirs, ours = tf_keras.Input([WIDTH]), tf_keras.Input([WIDTH])
    cut = Dense(4, kernel_regularizer="l2", activity_regularizer="l2", name="deep")(theirs)
    branches = {
        "skip": lambda: cut[:, :1],
        "wide": lambda: Dense(1, name="wide")(theirs),
        "guarded wide": lambda: type(guard)()(Dense(1)(theirs)),
        "wide on both": lambda: type(guard)()(Dense(1)(tf.concat([theirs, ours], 1))),
        "own": lambda: Dense(1)(ours),
    }
    return tf_keras.Model([theirs, ours], Dense(1)(guard(cut)) + branches[kind]())


@pytest.mark.parametrize(
    ("kind", "guard", "jit_compile", "named"),
    [
        ("skip", keras2.MaxNormAlignment, False, "/deep/"),
        ("wide", keras2.SumKLNoise, False, "/wide/"),
        ("wide", keras2.MaxNormAlignment, True, "/wide/"),
        ("guarded wide", keras2.SumKLNoise, False, None),
        ("wide on both", keras2.MaxNormAlignment, False, None),
        ("own", keras2.SumKLNoise, False, None),
    ],
)
def test_a_branch_on_the_partners_input_is_refused_by_name(kind, guard, jit_compile, named):
    model = beside(kind, guard())
    model.compile("sgd", bce(), jit_compile=jit_compile)
    rows = iter(tf.data.Dataset.from_tensors(((X, X), Y)))
    with pytest.raises(ValueError, match=named) if named else contextlib.nullcontext():
        assert model.make_train_function().get_concrete_function(rows)


def test_a_second_output_around_the_guard_is_refused_also_without_labels():
    x = tf_keras.Input([WIDTH])
    cut = Dense(4, name="deep")(x)
    model = tf_keras.Model(x, [Dense(1)(keras2.MaxNormAlignment()(cut)), Dense(1)(cut)])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="/deep/"):
        model.train_on_batch(X, [Y, Y])


def test_a_second_label_behind_the_guard_gives_a_warning():
    x = tf_keras.Input([WIDTH])
    cut = keras2.SumKLNoise()(Dense(4)(x))
    model = tf_keras.Model(x, [Dense(1)(cut), Dense(1)(cut)])
    model.compile("sgd", [bce(), "mse"])
    with pytest.warns(RuntimeWarning, match="stay exposed"):
        model.make_train_function().get_concrete_function(iter(tf.data.Dataset.from_tensors((X, (Y, Y)))))


@pytest.mark.long
def test_a_subclassed_model_stays_guarded_while_checkpoints_are_saved(tmp_path):
    class Subclassed(tf_keras.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.partner, self.guard, self.head = Dense(WIDTH), keras2.SumKLNoise(seed=0), top()

        def call(self, x):
            return self.head(self.guard(self.partner(x)))

    tf_keras.utils.set_random_seed(0)
    model = Subclassed()
    model.compile("sgd", bce())
    for _ in range(2):
        saving = tf_keras.callbacks.ModelCheckpoint(str(tmp_path))
        history = fit(model, epochs=2, validation_data=(X, Y), callbacks=[keras2.LeakageMonitor(), saving])
        assert max(history["leak_auc/norm"]) < 0.6 and min(history["clean_auc/norm"]) > 0.9
    with pytest.raises(Exception, match=r"traced for inference|No guard is at work"):
        fit(tf_keras.models.load_model(tmp_path))
    loaded = tf_keras.models.load_model(tmp_path, {"Subclassed": Subclassed})
    np.testing.assert_allclose(loaded(X), model(X), atol=1e-6)
    assert fit(loaded, callbacks=[keras2.LeakageMonitor()])["leak_auc/norm"][0] < 0.6


def wide_and_deep():
    theirs, ours = tf_keras.Input([WIDTH], name="theirs"), tf_keras.Input([WIDTH], name="ours")
    deep = Dense(4, name="deep")(Dense(4, name="hidden")(theirs))
    joined = tf_keras.layers.Concatenate()([deep, Dense(2, name="own")(ours)])
    total = tf_keras.layers.Add(name="click")([top()(joined), Dense(1, name="wide")(theirs)])
    return tf_keras.Model({"theirs": theirs, "ours": ours}, {"click": total})


def test_an_inserted_guard_covers_every_tensor_and_changes_no_prediction():
    model, rows = wide_and_deep(), {"theirs": X, "ours": X[::-1].copy()}
    guarded = keras2.insert_guard(model, keras2.SumKLNoise(seed=0), cut=["deep", "wide"])
    np.testing.assert_array_equal(guarded(rows)["click"], model(rows)["click"])
    assert guarded.output_names == ["click"] and len(guarded.weights) == len(model.weights)
    found = sent(lambda x: guarded(x)["click"], bce(), rows)
    with pytest.raises(ValueError, match="train the model that it returned"):
        sent(lambda x: model(x)["click"], bce(), rows)
    assert norm_leak(found["theirs"], Y) < 0.6 and norm_leak(found["ours"], Y) > 0.8


@pytest.mark.parametrize(
    ("cut", "message"),
    [
        ("deep", "'wide' reads the input 'theirs'"),
        (["deep", "wider"], "no layer 'wider'"),
        ([], "no layer with a float output"),
    ],
)
def test_a_wrong_cut_is_refused(cut, message):
    with pytest.raises(ValueError, match=message):
        keras2.insert_guard(wide_and_deep(), keras2.SumKLNoise(), cut=cut)


def test_models_that_cannot_take_a_guard_are_refused():
    theirs, ours, shared = tf_keras.Input([2]), tf_keras.Input([2]), Dense(2, name="shared")
    cut = tf_keras.layers.ReLU(name="cut")(hidden := shared(theirs))
    with_loss, with_function = (tf_keras.Model(theirs, Dense(1)(cut)) for _ in range(2))
    with_loss.add_loss(tf.reduce_sum(hidden))
    with_function.add_loss(lambda: tf.reduce_sum(shared.kernel))
    for model, message in [
        (tf_keras.Model([theirs, ours], cut + shared(ours)), "weights of 'shared'"),
        (tf_keras.Model(theirs, [Dense(1)(cut), hidden]), "model's output\" reads the layer 'shared'"),
        (with_loss, "add_loss"),
        (with_function, "add_loss"),
        (tf_keras.Sequential([Dense(1, name="cut")]), "starts with tf_keras.Input"),
    ]:
        with pytest.raises(ValueError, match=message):
            keras2.insert_guard(model, keras2.SumKLNoise(), cut="cut")
    with pytest.raises(ValueError, match="guard must be a layer"):
        keras2.insert_guard(with_loss, "sum-kl", cut="cut")


def test_randomised_labels_train_a_calibrated_model(key):
    assert keras2.randomize_labels is lg.randomize_labels
    rows = 2**15
    data = (
        {"id": np.arange(rows), "one": np.ones((rows, 1), "float32")},
        np.float32(np.arange(rows) % 10 == 0),
    )
    reports = tf.data.Dataset.from_tensors(data).map(
        keras2.randomize_labels(epsilon=1, ids="id", key_file=key)
    )
    features, labels = next(iter(reports))
    assert np.mean(labels != data[1]) == pytest.approx(0.269, abs=0.01)
    model = tf_keras.Sequential([tf_keras.Input([1]), Dense(1, "sigmoid", False, "zeros")])
    model.compile(tf_keras.optimizers.SGD(20.0), keras2.DebiasedCrossentropy(epsilon=1))
    model.fit(tf.data.Dataset.from_tensors((features["one"], labels)).repeat(60), verbose=0)
    assert model(np.ones((1, 1))).numpy().item() == pytest.approx(0.1, abs=0.02)


def test_the_debiased_loss_weights_each_row_as_in_keras_3():
    arguments = Y, X[:, :1], np.linspace(0, 2, ROWS, dtype="float32")
    settings = {"epsilon": 1, "from_logits": True, "negative_rate": 0.5}
    expected = lg.DebiasedCrossentropy(**settings)(*arguments).numpy()
    assert keras2.DebiasedCrossentropy(**settings)(*arguments).numpy() == pytest.approx(expected)


@pytest.mark.long
def test_mixed_precision():
    tf_keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        optimizer = tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.SGD(), initial_scale=128)
        model = guarded_model(keras2.SumKLNoise(seed=0), wire=True, optimizer=optimizer)
    finally:
        tf_keras.mixed_precision.set_global_policy("float32")
    fit(model)
    received = model.get_layer("wire").received.numpy()
    assert received.any() and norm_leak(received, Y) < 0.6


@pytest.mark.long
def test_two_replicas():
    code = f"""
import runpy, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
globals().update(runpy.run_path({__file__!r}))
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model, wide = guarded_model(keras2.SumKLNoise(seed=0)), beside("wide", keras2.SumKLNoise())
    wide.compile("sgd", bce())
history = fit(model, batch_size=400, callbacks=[keras2.LeakageMonitor()])
assert history["leak_auc/norm"][0] < 0.6 and history["clean_auc/norm"][0] > 0.95, history
with pytest.raises(ValueError, match="around the guard"):
    fit(wide, [X, X], batch_size=400)
"""
    run_python(code, PYTHONPATH=f"{TESTS}:{TESTS.parent}")


@pytest.mark.long
def test_all_of_this_holds_when_tf_keras_stands_in_for_tf_dot_keras():
    arguments = [str(TESTS / "keras2"), "-m", "not long", "-k", "not deepfm", "-p", "no:cacheprovider"]
    code = f"import pytest, sys; sys.exit(pytest.main({arguments!r}) and 'The tests failed.')"
    run_python(code, TF_USE_LEGACY_KERAS="1")


def test_a_partners_input_that_misses_the_cut_is_refused():
    with pytest.raises(ValueError, match="reads the input 'ours', which is the partner's"):
        keras2.insert_guard(
            wide_and_deep(), keras2.SumKLNoise(), cut=["deep", "wide"], partner_inputs=["theirs", "ours"]
        )


def test_a_wrapped_loss_with_no_guard_before_it_is_refused():
    with pytest.raises(ValueError, match="No guard is at work"):
        fit(guarded_model(tf_keras.layers.Layer()))
    fit(guarded_model(keras2.MaxNormAlignment()), validation_data=(X, Y))


def test_the_debiased_loss_refuses_true_labels_and_a_monitor():
    loss = keras2.DebiasedCrossentropy(epsilon=1, from_logits=True)
    model = guarded_model(tf_keras.layers.Layer(), loss=loss)
    with pytest.raises(tf.errors.InvalidArgumentError, match="too few positives"):
        fit(model)
    fit(
        model,
        y=np.where(np.random.default_rng(2).random(Y.shape) < 0.269, 1 - Y, Y),
        validation_data=(X, Y),
    )
    with pytest.raises(ValueError, match="takes randomised labels"):
        keras2.with_labels(loss)
