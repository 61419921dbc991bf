"""LabelDP's guarantee, bit for bit, and every way of training that it holds under."""

import json
import math
import zipfile

import keras
import numpy as np
import pytest
import tensorflow as tf
from label_dp_support import IDS, OWN, X, Y, dp_model, make_head, responses, twin_labels
from reports import LOGITS, reading_party, sent, tapped_model
from sklearn.metrics import roc_auc_score
from split import ROWS, WIDTH, Wire, click_data, fit
from support import long

import tf_labelguard as lg
from tf_labelguard import _account_core
from tf_labelguard.privacy._opening import throwaway_key

FEATURES = {"x": X, "own": OWN, "id": IDS}


def protected(key, head=None, compiling=None, **options):
    x, own = keras.Input([8], name="x"), keras.Input([2], name="own")
    cut = Wire()(keras.layers.Dense(WIDTH, activation="tanh", kernel_regularizer="l2")(x))
    plain = keras.Model([x, own], (head or make_head())([cut, own]))
    model = lg.protect(plain, cut="wire", ids="id", key_file=key, shadow_inputs="own", **options)
    model.compile(**{"optimizer": "adam", "loss": LOGITS, **(compiling or {})})
    return model


def sent_over_epochs(model, labels, *, callbacks=(), epochs=3, **options):
    heard, wire = [], model.get_layer("wire")
    record = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: heard.append(wire.received.numpy()))
    fit(model, FEATURES, labels, epochs=epochs, callbacks=[record, *callbacks], **options)
    return np.array(heard)


@pytest.mark.parametrize(
    "way", ["graph", "xla", *long("eager", "weights", "prior", "pretrained", "float16", "penalty")]
)
def test_equal_reports_send_identical_bits(way, mixed_precision):
    def run(labels):
        keras.utils.set_random_seed(0)
        head = make_head(bias=float(np.log(labels.mean() / (1 - labels.mean()))) if way == "prior" else 0.0)
        compiling, fitting = {"run_eagerly": way == "eager", "jit_compile": way == "xla"}, {}
        if way == "pretrained":
            head.set_weights([w + labels.mean() for w in head.get_weights()])
        if way == "weights":
            fitting = {"class_weight": {0: 1.0, 1: 1 / labels.mean()}}
        if way == "float16":  # This scale overflows at first, and would keep the served head overflowing.
            compiling["optimizer"] = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 2.0**23)
            fitting = {"sample_weight": 1 + 1e4 * labels.mean() * labels[:, 0], "epochs": 40}
        with throwaway_key(0) as key:
            options = {"distance_correlation": 0.1 * (way == "penalty"), "sample_weights": "private"}
            model = protected(key, head, compiling, **options)
            return sent_over_epochs(model, labels, **fitting), head.get_weights()[-1]

    if way == "float16":
        mixed_precision("mixed_float16")
    (first, served), (second, other_served) = run(Y), run(twin_labels(Y))
    assert np.isfinite(first[-1]).all() and first[-1].any() and (first[-1] != first[-2]).any()
    assert first.tobytes() == second.tobytes()
    assert served != other_served


def test_the_same_check_fails_for_a_shadow_that_copies_the_served_head():
    class CopyTheServedHead(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            for ours, theirs in zip(self.model.guard.shadow.weights, self.model.head.weights, strict=True):
                ours.assign(theirs)

    def run(labels):
        keras.utils.set_random_seed(0)
        with throwaway_key(0) as key:
            return sent_over_epochs(protected(key), labels, epochs=2, callbacks=[CopyTheServedHead()])

    first, second = run(Y), run(twin_labels(Y))
    assert first[0].tobytes() == second[0].tobytes()
    assert first[1].tobytes() != second[1].tobytes()


@pytest.mark.parametrize("classes", [2, 5])
def test_the_flip_rate_is_the_stated_one(classes, tmp_path):
    rows, keep = 200_000, math.e / (math.e + classes - 1)
    labels = np.arange(rows) % classes
    randomize = lg.randomize_labels(epsilon=1, classes=classes, ids="id", key_file=tmp_path / "key")
    first, second = (randomize({"id": tf.range(rows)}, tf.constant(labels))[1].numpy() for _ in range(2))
    shares = np.bincount((first - labels) % classes) / rows
    # Over 6 standard errors.
    np.testing.assert_allclose(shares, [keep] + [keep / math.e] * (classes - 1), atol=0.007)
    assert (first == second).all()


def test_draws_are_chacha20():
    """The block of RFC 8439, section 2.3.2."""
    key = np.frombuffer(bytes(range(32)), "<u4").tolist()
    ids, tags = (np.full(19, value) for value in (0x09000000_00000001, 0x4A000000))
    expected = [0x15593BD1_E4E7F110, 0xC47120A3_1FDD0F50 % 2**63]
    assert _account_core.keyed_draws(key, ids, tags).tolist() == [expected] * 19


def test_another_label_task_epsilon_revision_or_column_is_an_independent_draw(key):
    ids, zeros = np.arange(50_000), np.zeros(50_000, int)
    two_columns = keras.Sequential([keras.Input([2]), keras.layers.Dense(2, kernel_initializer="identity")])
    party = lg.ActiveParty(two_columns, guard="label-dp:2", key_file=key)
    flips = [
        responses(zeros, ids),
        1 - responses(zeros + 1, ids),
        responses(zeros, ids, task="conversion"),
        responses(zeros, ids, epsilon=1.01),
        responses(zeros, ids, revision=1),
        *(party.train_step(np.zeros((50_000, 2), "f"), np.zeros((50_000, 2), "f"), ids=ids) < 0).T,
    ]
    assert np.abs(np.corrcoef(flips) - np.eye(7)).max() < 0.02
    np.testing.assert_allclose(np.mean(flips, 1), 1 / (1 + math.e), atol=0.01)


def test_sum_kl_is_the_same_guarantee_in_another_unit():
    assert lg.LabelDP(sum_kl=0.16).epsilon == pytest.approx(0.4027, abs=1e-4)
    assert lg.LabelDP(epsilon=1).sum_kl == pytest.approx(2 * math.tanh(0.5))


BIG_X, BIG_Y = click_data(8192)
BIG = {"x": BIG_X, "id": np.arange(8192)}


def partner_only(key, head, loss, labels, learning_rate=0.03):
    """A narrow cut, which tells the head nothing unless the partner learns."""
    keras.utils.set_random_seed(0)
    x, start = keras.Input([8], name="x"), keras.initializers.Constant(np.eye(8)[:, 7:])
    plain = keras.Model(x, head(keras.layers.Dense(1, kernel_initializer=start, name="cut")(x)))
    model = lg.protect(plain, cut="cut", guard="label-dp:2", ids="id", key_file=key)
    model.compile(keras.optimizers.Adam(learning_rate), loss)
    fit(model, BIG, labels, epochs=12)
    assert model.guard.spent_epsilon == 2
    return model.predict(BIG, batch_size=8192, verbose=0)


def dense(*arguments, **options):
    return lambda cut: keras.layers.Dense(*arguments, **options)(cut)


@pytest.mark.long
@pytest.mark.parametrize("probabilities", [False, True])
def test_the_partner_learns_and_the_served_head_is_calibrated(probabilities, key):
    loss = keras.losses.BinaryCrossentropy(from_logits=not probabilities)
    scores = partner_only(key, dense(1, "sigmoid" if probabilities else None), loss, BIG_Y, 0.1)
    assert roc_auc_score(BIG_Y, scores) > 0.72
    assert np.mean(scores if probabilities else tf.sigmoid(scores)) == pytest.approx(BIG_Y.mean(), rel=0.05)


@pytest.mark.long
def test_the_utility_check_fails_on_a_guard_that_sends_zeros(monkeypatch, key):
    monkeypatch.setattr("tf_labelguard.guards._label_dp.report_loss", lambda chances, *_: 0 * chances[..., 0])
    assert roc_auc_score(BIG_Y, partner_only(key, dense(1), LOGITS, BIG_Y)) < 0.55


@pytest.mark.long
@pytest.mark.parametrize("one_hot", [False, True])
def test_several_classes(one_hot, key):
    y = np.digitize(BIG_X[:, 0], [-0.5, 0.5])
    loss = "categorical_crossentropy" if one_hot else "sparse_categorical_crossentropy"
    scores = partner_only(key, dense(3, "softmax"), loss, np.eye(3)[y] if one_hot else y)
    assert np.mean(scores.argmax(1) == y) > 0.8


@pytest.mark.long
@pytest.mark.parametrize("apart", [False, True], ids=["columns", "outputs"])
def test_two_tasks_share_one_budget(apart, key):
    y, names = np.stack([BIG_X[:, 0] > 0, BIG_X[:, 0] < -1], 1).astype("f"), ("click", "buy")
    if apart:
        labels, losses = {"click": y[:, :1], "buy": y[:, 1:]}, dict.fromkeys(names, LOGITS)
        scores = partner_only(key, lambda cut: {name: dense(1)(cut) for name in names}, losses, labels)
        scores = np.hstack([scores[name] for name in names])
    else:
        scores = partner_only(key, dense(2), LOGITS, y)
    assert roc_auc_score(y, scores) > 0.95


@pytest.mark.parametrize("guard", [{}, {"guard": "pooled", "groups": "row"}], ids=["label-dp", "pooled"])
@pytest.mark.parametrize("missing", ["ids", "key_file"])
def test_nothing_is_sent_without_ids_and_a_key(missing, guard, key):
    model, tap = tapped_model(**{"key_file": key, **guard, missing: None})
    rows = {"row": np.arange(64), "id": np.arange(64)}
    for train in (
        lambda: model.fit(rows, np.ones(64), verbose=0),
        lambda: model.train_on_batch(rows, np.ones(64)),
    ):
        with pytest.raises(ValueError, match=r"needs ids=.*key_file="):
            train()
    assert not tap.heard()


def test_the_other_routes_need_them_too(key):
    for call in (
        lambda: sent(reading_party(None), [0, 1], [1, 2]),
        lambda: sent(reading_party(key), [0, 1], None),
        lambda: lg.randomize_labels(epsilon=1),
        lambda: lg.randomize_labels(epsilon=1, ids="id"),
        lambda: lg.pool_labels([1, 2], [0, 1], sum_kl=1, ids=[1, 2]),
        lambda: lg.pool_labels([1, 2], [0, 1], sum_kl=1, key_file=key),
    ):
        with pytest.raises(ValueError, match=r"needs ids=.*key_file="):
            call()


def test_as_a_layer_of_the_users_own_model_it_predicts_and_does_not_train(key):
    model = dp_model(guard := lg.LabelDP(make_head(), epsilon=1, key_file=key))
    assert model([X, OWN, IDS]).shape == (ROWS, 1)
    with pytest.raises(ValueError, match=r"lg\.protect"):
        fit(model, [X, OWN, IDS], Y)
    cut = tf.zeros([ROWS, WIDTH])
    with tf.GradientTape(), pytest.raises(ValueError, match=r"lg\.protect"):
        guard([cut, OWN], ids=IDS)
    traced = tf.function(lambda cut: guard([cut, OWN], ids=IDS)).get_concrete_function(cut)
    with pytest.raises(LookupError, match=r"lg\.protect"), tf.GradientTape() as tape:
        tape.watch(cut)
        tape.gradient(traced(cut), cut)


@pytest.mark.long
def test_bad_labels_are_refused_and_nothing_is_sent_or_recorded(key):
    model = protected(key, compiling={"jit_compile": True})
    with pytest.raises(ValueError, match="not -1/"):
        fit(model, FEATURES, 2 * Y - 1)
    assert not model.get_layer("wire").received.numpy().any() and model.guard.spent_epsilon == 0


@pytest.mark.long
def test_the_key_is_in_its_own_file_only_and_must_be_there_to_resume(tmp_path):
    fit(model := protected(key_file := tmp_path / "key"), FEATURES, Y)
    assert key_file.stat().st_mode & 0o777 == 0o600
    text = json.loads(key_file.read_text())["key"]
    model.save(tmp_path / "model.keras")
    lg.serving.export(model.shareable(), tmp_path / "export", {"x": X[:4], "own": OWN[:4]})
    with zipfile.ZipFile(tmp_path / "model.keras") as archive:
        stored = [archive.read(name) for name in archive.namelist()]
    stored += [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file() and path != key_file]
    assert not any(secret in content for content in stored for secret in (text.encode(), bytes.fromhex(text)))

    resumed = keras.saving.load_model(tmp_path / "model.keras")
    assert fit(resumed, FEATURES, 1 - Y, epochs=2).history["epsilon"] == [1, 1]
    key_file.rename(tmp_path / "moved")
    with pytest.raises(ValueError, match="missing"):
        fit(resumed, FEATURES, Y)
    assert not key_file.exists() and resumed.privacy_statement().epsilon == 1
    fit(other := protected(tmp_path / "other"), FEATURES, Y)
    resumed.guard.key_file = tmp_path / "other"
    with pytest.raises(ValueError, match="another key"):
        fit(resumed, FEATURES, Y)
    other.set_weights(model.get_weights())  # After the step was traced.
    with pytest.raises(ValueError, match="another key"):
        other.train_on_batch(FEATURES, Y)


@pytest.mark.long
def test_the_monitor_reads_the_bound(key):
    keras.utils.set_random_seed(0)
    logs = fit(
        protected(key), FEATURES, np.arange(ROWS)[:, None] % 2, callbacks=[lg.LeakageMonitor()]
    ).history
    assert logs["leak_auc/direction"][0] == pytest.approx(0.731, abs=0.05)


def test_bad_settings_are_named(key):
    head = make_head()
    for options, message in (
        ({}, "epsilon or sum_kl"),
        ({"epsilon": 1, "sum_kl": 1}, "only one"),
        ({"epsilon": 0}, "above 0"),
        ({"epsilon": 2, "max_epsilon": 1}, "at least the guard's own"),
        ({"epsilon": 1, "shadow": head}, "share a layer"),
        ({"epsilon": 1, "seed": 0}, "takes no seed"),
    ):
        with pytest.raises(ValueError, match=message):
            lg.LabelDP(head, **options)
    with pytest.raises(ValueError, match="needs users="):
        sent(reading_party(key, rows_per_user=2), [0, 1], [1, 2])


MANY_X, MANY_Y = click_data(60_000)
MANY = {"x": MANY_X[:, :1], "id": np.arange(60_000)}


def trained(model, dataset, loss):
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.3, 150)), loss)
    model.fit(dataset.batch(2048).cache().repeat(), steps_per_epoch=150, verbose=0, shuffle=False)
    return model


@pytest.mark.long
def test_down_sampling_after_randomisation_keeps_both_heads_calibrated(key):
    keras.utils.set_random_seed(0)
    guard = lg.LabelDP(epsilon=2, negative_rate=0.25, key_file=key)
    dataset = guard.downsample(tf.data.Dataset.from_tensor_slices((MANY, MANY_Y)), ids="id")
    ((_, _, weights),) = dataset.batch(60_000)
    assert len(weights) < 28_000
    x = keras.Input([1], name="x")
    plain = keras.Model(x, dense(1)(dense(1, kernel_initializer="ones", name="cut")(x)))
    model = trained(
        lg.protect(plain, cut="cut", guard=guard, ids="id", sample_weights="private"), dataset, LOGITS
    )
    for each in (model, model.shareable()):
        assert np.mean(tf.sigmoid(each({"x": MANY["x"]}))) == pytest.approx(MANY_Y.mean(), rel=0.05)


@pytest.mark.parametrize("debiased", [True, *long(False)])
def test_the_plain_pieces_recover_the_true_rate(debiased, key):
    keras.utils.set_random_seed(0)
    randomize = lg.randomize_labels(epsilon=1.5, ids="id", key_file=key)
    dataset = tf.data.Dataset.from_tensors((MANY, MANY_Y)).map(randomize).unbatch()
    loss = lg.DebiasedCrossentropy(epsilon=1.5, from_logits=True)
    loss = keras.losses.deserialize(keras.losses.serialize(loss)) if debiased else LOGITS
    inputs = {"x": keras.Input([1]), "id": keras.Input([], dtype="int64")}
    scores = tf.sigmoid(trained(keras.Model(inputs, dense(1)(inputs["x"])), dataset, loss)(MANY))
    assert roc_auc_score(MANY_Y, scores) > 0.72
    assert (np.mean(scores) == pytest.approx(MANY_Y.mean(), rel=0.05)) == debiased


def test_the_debiased_loss_refuses_to_train_on_true_labels():
    model = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)])
    model.compile("sgd", lg.DebiasedCrossentropy(epsilon=1, from_logits=True))
    rare, before = (np.arange(ROWS) % 50 == 0).astype("float32"), model.get_weights()[0]
    assert np.isfinite(model.evaluate(X, rare, verbose=0))
    with pytest.raises(tf.errors.InvalidArgumentError, match="randomize_labels"):
        fit(model, X, rare)
    np.testing.assert_array_equal(model.get_weights()[0], before)
