"""LabelDP's key, accountant and refusals."""

import json
import shutil
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from label_dp_support import IDS, OWN, X, Y, dp_model, make_head
from sklearn.metrics import roc_auc_score
from split import bce, click_data, fit, received
from support import TESTS

import tf_labelguard as lg

ROWS = [X, OWN, IDS]


@pytest.fixture
def keyed(tmp_path):
    def make(compiling=None, **options):
        guard = lg.LabelDP(
            make_head(), **{"epsilon": 1, "key_file": tmp_path / "key", "ledger_ids": 2000, **options}
        )
        return guard, dp_model(guard, **compiling or {})

    return make


def changed(labels, row=7):
    return np.where(np.arange(len(labels))[:, None] == row, 1 - labels, labels)


@pytest.mark.long
def test_with_ids_epochs_shuffling_and_restarts_and_changed_labels_are_free(keyed, tmp_path):
    _, model = keyed()
    assert fit(model, ROWS, Y, epochs=3, batch_size=100, shuffle=True).history["epsilon"] == [1, 1, 1]
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    assert fit(model, ROWS, Y).history["epsilon"] == [1]
    assert fit(model, ROWS, changed(Y), epochs=2).history["epsilon"] == [1, 1]

    model.save_weights(tmp_path / "model.weights.h5")
    _, model = keyed(epsilon=0.5)
    model.load_weights(tmp_path / "model.weights.h5")
    assert fit(model, ROWS, Y, epochs=2).history["epsilon"] == [1.5, 1.5]


@pytest.mark.long
def test_without_ids_each_pass_is_charged_up_to_a_cap_that_survives_checkpoints(tmp_path):
    def make():
        return dp_model(lg.LabelDP(make_head(), epsilon=1, max_epsilon=3), ids=False)

    model = make()
    history = fit(model, [X, OWN], Y, epochs=2, batch_size=256, validation_split=0.25).history
    assert history["epsilon"] == [1, 2]
    saved = tf.train.Checkpoint(model).save(tmp_path / "checkpoint")
    model = make()
    tf.train.Checkpoint(model).restore(saved).expect_partial()
    model.train_on_batch([X, OWN], Y)
    with pytest.raises(ValueError, match="max_epsilon=3"):
        fit(model, [X, OWN], Y)
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_epsilon=3"):
        model.train_on_batch([X, OWN], Y)
    assert model.get_layer("guard").spent_epsilon == 3


def test_a_custom_loop_pays_for_each_step_unless_it_declares_passes():
    guard = lg.LabelDP(keras.layers.Dense(1), epsilon=1)

    @tf.function
    def step(cut):
        with tf.GradientTape() as tape:
            tape.watch(cut)
            out = guard(cut, labels=Y)
        return tape.gradient(out, cut)

    assert (step(X) != step(X)).numpy().any()
    assert guard.spent_epsilon == 2
    guard.new_pass()
    step(X), step(X)
    assert guard.spent_epsilon == 3


@pytest.mark.long
def test_under_xla_a_spent_budget_sends_zeros_and_raises():
    guard = lg.LabelDP(make_head(), epsilon=1, max_epsilon=1)
    model = dp_model(guard, ids=False, jit_compile=True)
    model.train_on_batch([X, OWN], Y)
    assert received(model).any()
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_epsilon=1"):
        model.train_on_batch([X, OWN], Y)
    assert not received(model).any()
    assert guard.spent_epsilon == 1


@pytest.mark.long
def test_the_key_is_in_its_own_file_only_and_must_be_there_to_resume(keyed, tmp_path):
    _, model = keyed()
    fit(model, ROWS, Y)
    key_file = tmp_path / "key"
    assert key_file.stat().st_mode & 0o777 == 0o600
    text = json.loads(key_file.read_text())["key"]
    ((key, _),) = model.get_layer("guard")._source._keys.values()
    model.save(tmp_path / "model.keras")
    model.export(tmp_path / "export", verbose=False)
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        stored = [archive.read(name) for name in archive.namelist()]
    stored += [path.read_bytes() for path in (tmp_path / "key.account").iterdir()]
    exported = [path.read_bytes() for path in (tmp_path / "export").rglob("*") if path.is_file()]
    for secret in (text.encode(), bytes.fromhex(text), key.words.read().numpy().tobytes()):
        assert not any(secret in content for content in stored + exported)
    assert not any(b"Labelguard" in content for content in exported)

    def resume():
        fit(keras.saving.load_model(tmp_path / "model.keras"), ROWS, Y)

    key_file.chmod(0o644)
    with pytest.raises(ValueError, match="chmod 600"):
        resume()
    key_file.unlink()
    with pytest.raises(ValueError, match="missing"):
        resume()
    assert not key_file.exists()
    _, other = keyed()
    fit(other, ROWS, Y)
    with pytest.raises(ValueError, match="another key"):
        resume()
    other.set_weights(model.get_weights())  # After the step was traced.
    with pytest.raises(tf.errors.InvalidArgumentError, match="another key"):
        other.train_on_batch(ROWS, Y)


@pytest.mark.long
def test_a_stored_model_and_key_resume_with_the_same_draws(tmp_path):
    model = keras.saving.load_model(TESTS / "stored" / "label_dp_format_1.keras")
    guard = model.get_layer("guard")
    guard.key_file = shutil.copy(TESTS / "stored" / "label_dp_format_1.key", tmp_path)
    (tmp_path / "label_dp_format_1.key").chmod(0o600)
    assert fit(model, ROWS, Y).history["epsilon"] == [1]
    assert fit(model, ROWS, changed(Y)).history["epsilon"] == [1]
    randomize = lg.randomize_labels(epsilon=1, ids=0, key_file=guard.key_file, ledger_ids=0)
    _, drawn = randomize([IDS[:32]], tf.zeros(32, tf.int32))
    assert "".join(map(str, drawn.numpy())) == "00010100000011010000100100000001"


@pytest.mark.parametrize(
    "callback",
    [
        keras.callbacks.EarlyStopping(),
        keras.callbacks.ReduceLROnPlateau("loss"),
        lg.LeakageMonitor(budget=0.8, on_breach="stop"),
    ],
)
def test_callbacks_that_true_labels_steer_are_refused(keyed, callback):
    guard, model = keyed()
    with pytest.raises(ValueError, match="true labels"):
        fit(model, ROWS, Y, callbacks=[callback])
    assert guard.spent_epsilon == 0


def test_global_clipping_is_refused(keyed):
    with pytest.raises(ValueError, match="global_clipnorm"):
        fit(keyed({"optimizer": keras.optimizers.Adam(global_clipnorm=1)})[1], ROWS, Y)


@pytest.mark.parametrize("route", ["skip", "shared below", "shared with the head", "second loss"])
def test_a_route_around_the_guard_is_refused(route):
    x, below, head = keras.Input([8]), keras.layers.Dense(8), keras.layers.Dense(1)
    cut = keras.layers.Dense(8)(below(x))
    out = lg.LabelDP(keras.Sequential([below, head]) if route == "shared with the head" else head, epsilon=1)(
        cut
    )
    if route in ("skip", "shared below"):
        out += (cut if route == "skip" else below(2 * x))[:, :1]
    two = route == "second loss"
    model = keras.Model(x, [out, keras.layers.Dense(1)(cut)] if two else out)
    model.compile("adam", [bce(), "mse"] if two else bce())
    with pytest.raises(ValueError, match="around"):
        fit(model, X, [Y, Y] if two else Y)


def test_bad_settings_are_named():
    head = make_head()
    for options, message in (
        ({}, "epsilon or sum_kl"),
        ({"epsilon": 1, "sum_kl": 1}, "only one"),
        ({"epsilon": 0}, "above 0"),
        ({"epsilon": 2, "max_epsilon": 1}, "at least epsilon"),
        ({"epsilon": 1, "shadow": head}, "share a layer"),
    ):
        with pytest.raises(ValueError, match=message):
            lg.LabelDP(head, **options)
    with pytest.raises(ValueError, match="key_file"):
        dp_model(lg.LabelDP(head, epsilon=1))
    with pytest.warns(UserWarning, match="flip rate of 4.5e-05"):
        lg.LabelDP(head, epsilon=10)


def logistic(layer, inputs, dataset, loss, **options):
    """Fits a logistic model of one feature, and returns its predictions."""
    model = keras.Model(inputs, layer(inputs["x"], **options))
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.3, 150)), loss)
    model.fit(dataset.batch(2048).cache().repeat(), steps_per_epoch=150, verbose=0, shuffle=False)
    return model


MANY_X, MANY_Y = click_data(60_000)
MANY = {"x": MANY_X[:, :1], "id": np.arange(60_000)}


@pytest.mark.long
def test_down_sampling_after_randomisation_keeps_both_heads_calibrated():
    keras.utils.set_random_seed(0)
    guard = lg.LabelDP(keras.layers.Dense(1), epsilon=2, negative_rate=0.25, ledger_ids=0, seed=0)
    dataset = guard.downsample(tf.data.Dataset.from_tensor_slices((MANY, MANY_Y)), ids="id")
    ((_, _, weights),) = dataset.batch(60_000)
    assert len(weights) < 28_000
    inputs = {"x": keras.Input([1]), "id": keras.Input([], dtype="int64")}
    cut = keras.layers.Dense(1, kernel_initializer="ones")
    logistic(lambda x, ids: guard(cut(x), ids=ids), inputs, dataset, bce(), ids=inputs["id"])
    for head in (guard.head, guard.shadow):
        assert np.mean(tf.sigmoid(head(cut(MANY["x"])))) == pytest.approx(MANY_Y.mean(), rel=0.05)


@pytest.mark.parametrize("debiased", [True, False])
def test_the_plain_pieces_recover_the_true_rate(debiased, tmp_path):
    keras.utils.set_random_seed(0)
    key = tmp_path / "key"  # A fixed key makes this test repeat.
    key.write_text(json.dumps({"format": 1, "key": "00" * 32}))
    key.chmod(0o600)
    randomize = lg.randomize_labels(epsilon=1.5, ids="id", key_file=key)
    dataset = tf.data.Dataset.from_tensors((MANY, MANY_Y)).map(randomize).unbatch()
    loss = lg.DebiasedCrossentropy(epsilon=1.5, from_logits=True)
    loss = keras.losses.deserialize(keras.losses.serialize(loss)) if debiased else bce()
    inputs = {"x": keras.Input([1]), "id": keras.Input([], dtype="int64")}
    scores = tf.sigmoid(logistic(keras.layers.Dense(1), inputs, dataset, loss)(MANY))
    assert roc_auc_score(MANY_Y, scores) > 0.72
    assert (np.mean(scores) == pytest.approx(MANY_Y.mean(), rel=0.05)) == debiased
