"""LabelDP's guarantee, bit for bit, and every way of training that it holds under."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf
from label_dp_support import IDS, OWN, X, Y, dp_model, make_head, responses, sent_over_epochs, twin_labels
from sklearn.metrics import roc_auc_score
from split import ROWS, bce, click_data, fit, received
from support import long, run_python

import tf_labelguard as lg
from tf_labelguard.ops import _response


def with_prior(labels):
    return make_head(bias=float(np.log(labels.mean() / (1 - labels.mean()))))


@pytest.mark.parametrize(
    "way", ["graph", "eager", "xla", *long("weights", "prior", "pretrained", "float16", "penalty")]
)
def test_equal_randomised_labels_send_identical_bits(way, mixed_precision):
    def run(labels):
        keras.utils.set_random_seed(0)
        head = with_prior(labels) if way == "prior" else make_head()
        options, fitting = {"run_eagerly": way == "eager", "jit_compile": way == "xla"}, {}
        if way == "pretrained":
            head.set_weights([w + labels.mean() for w in head.get_weights()])
        if way == "weights":
            fitting = {"class_weight": {0: 1.0, 1: 1 / labels.mean()}}
        if way == "float16":  # This scale overflows at first, and would keep the served head overflowing.
            options["optimizer"] = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 2.0**23)
            fitting = {"sample_weight": 1 + 1e4 * labels.mean() * labels[:, 0], "epochs": 8}
        guard = lg.LabelDP(head, epsilon=1, seed=0, distance_correlation=0.1 * (way == "penalty"))
        model = dp_model(guard, **options)
        return sent_over_epochs(model, labels, **fitting), head.get_weights()[-1]

    if way == "float16":
        mixed_precision("mixed_float16")
    (first, served), (second, other_served) = run(Y), run(twin_labels(Y))
    assert np.isfinite(first[-1]).all() and first[-1].any() and (first[-1] != first[-2]).any()
    assert first.tobytes() == second.tobytes()
    assert served != other_served


def test_the_same_check_fails_for_a_head_trained_on_true_labels():
    class CopyTheServedHead(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            guard = self.model.get_layer("guard")
            guard.shadow.set_weights(guard.head.get_weights())

    def run(labels):
        keras.utils.set_random_seed(0)
        model = dp_model(lg.LabelDP(make_head(), epsilon=1, seed=0))
        return sent_over_epochs(model, labels, callbacks=[CopyTheServedHead()])

    first, second = run(Y), run(twin_labels(Y))
    assert first[0].tobytes() == second[0].tobytes()
    assert first[1].tobytes() != second[1].tobytes()


@pytest.mark.long
@pytest.mark.parametrize("classes", [2, 5])
def test_the_flip_rate_is_the_stated_one(classes, path, monkeypatch, tmp_path):
    monkeypatch.setenv("LABELGUARD_PATH", path)
    rows, keep = 200_000, math.e / (math.e + classes - 1)
    labels = np.arange(rows) % classes
    keyed = lg.randomize_labels(epsilon=1, classes=classes, ids="id", key_file=tmp_path / "key")
    with pytest.warns(UserWarning, match="each pass"):
        fresh = tf.function(lg.randomize_labels(epsilon=1, classes=classes))
    for randomize, repeats in ((keyed, True), (fresh, False)):
        first, second = (randomize({"id": tf.range(rows)}, tf.constant(labels))[1].numpy() for _ in range(2))
        shares = np.bincount((first - labels) % classes) / rows
        # Over 6 standard errors.
        np.testing.assert_allclose(shares, [keep] + [keep / math.e] * (classes - 1), atol=0.007)
        assert (first == second).all() == repeats


def test_draws_are_chacha20_on_both_paths(path):
    """The block of RFC 8439, section 2.3.2."""
    key = tf.constant(np.frombuffer(bytes(range(32)), "<u4"))
    ids, tags = (tf.constant([value] * 11, tf.int64) for value in (0x09000000_00000001, 0x4A000000))
    expected = [0x15593BD1_E4E7F110, 0xC47120A3_1FDD0F50 % 2**63]
    assert _response.keyed_draws(key, ids, tags, path).numpy().tolist() == [expected] * 11


def test_another_label_task_epsilon_or_revision_is_an_independent_draw():
    ids, zeros = np.arange(50_000), np.zeros(50_000, int)
    flips = [
        responses(zeros, ids),
        1 - responses(zeros + 1, ids),
        responses(zeros, ids, name="conversion"),
        responses(zeros, ids, epsilon=1.01),
        responses(zeros, ids, revision=1),
        *responses(np.zeros((50_000, 2), int), ids, epsilon=2.0).T,
    ]
    assert np.abs(np.corrcoef(flips) - np.eye(7)).max() < 0.02
    np.testing.assert_allclose(np.mean(flips, 1), 1 / (1 + math.e), atol=0.01)


def test_sum_kl_is_the_same_guarantee_in_another_unit():
    assert lg.LabelDP(make_head(), sum_kl=0.16).epsilon == pytest.approx(0.4027, abs=1e-4)
    assert lg.LabelDP(make_head(), epsilon=1).sum_kl == pytest.approx(2 * math.tanh(0.5))


def partner_only(head, loss, labels, *, learning_rate=0.03, **options):
    """A narrow cut, which tells the head nothing unless the partner learns."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input([8])
    cut = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(np.eye(8)[:, 7:]))(inputs)
    guard = lg.LabelDP(head(), seed=0, **{"epsilon": 2, **options})
    model = keras.Model(inputs, guard(cut))
    model.compile(keras.optimizers.Adam(learning_rate), loss)
    fit(model, BIG_X, labels, epochs=12)
    return model.predict(BIG_X, batch_size=8192, verbose=0), guard


BIG_X, BIG_Y = click_data(8192)


@pytest.mark.long
@pytest.mark.parametrize("probabilities", [False, True])
def test_the_partner_learns_and_the_served_head_is_calibrated(probabilities):
    head = lambda: keras.layers.Dense(1, "sigmoid" if probabilities else None)  # noqa: E731
    loss = lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=not probabilities))
    scores, _ = partner_only(head, loss, BIG_Y, learning_rate=0.1)
    assert roc_auc_score(BIG_Y, scores) > 0.72
    assert np.mean(scores if probabilities else tf.sigmoid(scores)) == pytest.approx(BIG_Y.mean(), rel=0.05)


@pytest.mark.long
def test_the_utility_check_fails_on_a_guard_that_sends_zeros(monkeypatch):
    monkeypatch.setattr(
        "tf_labelguard.guards._label_dp.response_loss", lambda probabilities, *_: 0 * probabilities
    )
    assert roc_auc_score(BIG_Y, partner_only(lambda: keras.layers.Dense(1), bce(), BIG_Y)[0]) < 0.55


@pytest.mark.long
@pytest.mark.parametrize("one_hot", [False, True])
def test_several_classes(one_hot):
    y = np.digitize(BIG_X[:, 0], [-0.5, 0.5])
    loss = lg.with_labels("categorical_crossentropy" if one_hot else "sparse_categorical_crossentropy")
    scores, _ = partner_only(lambda: keras.layers.Dense(3, "softmax"), loss, np.eye(3)[y] if one_hot else y)
    assert np.mean(scores.argmax(1) == y) > 0.8


@pytest.mark.long
@pytest.mark.parametrize("apart", [False, True], ids=["columns", "outputs"])
def test_two_tasks_share_one_budget(apart):
    def two_outputs():
        cut = keras.Input([1])
        return keras.Model(cut, {name: keras.layers.Dense(1)(cut) for name in ("click", "buy")})

    y = np.stack([BIG_X[:, 0] > 0, BIG_X[:, 0] < -1], 1).astype("f")
    if apart:
        labels = {"click": y[:, :1], "buy": y[:, 1:]}
        scores, guard = partner_only(two_outputs, {"click": bce(), "buy": bce()}, labels)
        scores = np.hstack([scores["click"], scores["buy"]])
    else:
        scores, guard = partner_only(lambda: keras.layers.Dense(2), bce(), y)
    assert roc_auc_score(y, scores) > 0.95
    assert guard.spent_epsilon == 12 * 2


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("explicit", [False, True])
def test_a_custom_loop_sends_the_randomised_label_once(compiled, explicit):
    guard = lg.LabelDP(keras.layers.Dense(1), epsilon=1, seed=0)
    loss = keras.losses.BinaryCrossentropy(from_logits=True) if explicit else bce()

    def step(cut, y):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(cut)
            value = loss(y, guard(cut, labels=y if explicit else None))
        return tape.gradient(value, cut), tape.gradient(value, cut)

    step = tf.function(step) if compiled else step
    first, again = step(tf.constant(X), tf.constant(Y))
    np.testing.assert_array_equal(first, again)
    told = (first @ guard.shadow.kernel).numpy() < 0
    assert np.mean(told == Y) == pytest.approx(0.731, abs=0.05)
    assert guard.spent_epsilon == 1


def test_a_subclassed_model_and_head_without_a_training_argument():
    class Head(keras.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.embed, self.dense = keras.layers.Embedding(2, 1), keras.layers.Dense(1)

        def call(self, inputs):
            return self.dense(inputs[0]) + self.embed(inputs[1])

    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.partner, self.guard = keras.layers.Dense(4), lg.LabelDP(Head(), epsilon=1)

        def call(self, x):
            return self.guard([self.partner(x), tf.cast(x[:, 0] > 0, tf.int32)])

    model = Model()
    model.compile("adam", bce())
    assert fit(model, X, Y, epochs=2).history["epsilon"] == [1, 2]
    assert model.partner.bias.numpy().any()


def test_a_custom_loop_gets_its_optimizers_loss_scale(mixed_precision):
    def sent(optimizer):
        keras.utils.set_random_seed(0)
        guard, cut = lg.LabelDP(keras.layers.Dense(1), epsilon=1, seed=0), tf.constant(X)
        if optimizer:
            guard.attach(optimizer)
        with tf.GradientTape() as tape:
            tape.watch(cut)
            loss = bce()(Y, guard(cut))
        return tape.gradient(loss, cut).numpy()

    plain = sent(None)
    mixed_precision("mixed_float16")
    scaled = sent(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam()))
    np.testing.assert_allclose(scaled / 2**15, plain, rtol=0.02, atol=1e-7)
    with pytest.warns(RuntimeWarning, match="attach"):
        sent(None)


def test_switched_off_it_is_the_plain_head():
    keras.utils.set_random_seed(0)
    guard = lg.LabelDP(keras.layers.Dense(1), epsilon=1, enabled=False)
    cut = tf.constant(X)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(cut)
        losses = [bce()(Y, layer(cut)) for layer in (guard, guard.head)]
    np.testing.assert_array_equal(*(tape.gradient(loss, cut) for loss in losses))


@pytest.mark.long
def test_bad_labels_raise_and_under_xla_also_send_nan():
    with pytest.raises(tf.errors.InvalidArgumentError, match="not -1/"):
        fit(dp_model(lg.LabelDP(make_head(), epsilon=1, seed=0)), [X, OWN, IDS], 2 * Y - 1)
    model = dp_model(lg.LabelDP(make_head(), epsilon=1), ids=False, jit_compile=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not -1/"):
        fit(model, [X, OWN], 0.9 * Y)
    assert np.isnan(received(model)).all()
    with pytest.raises(ValueError, match="with_labels"):
        fit(dp_model(lg.LabelDP(make_head(), epsilon=1), ids=False, loss="mse"), [X, OWN], Y)


@pytest.mark.long
def test_the_monitor_reads_the_bound():
    keras.utils.set_random_seed(0)
    model, random = dp_model(lg.LabelDP(make_head(), epsilon=1, seed=0)), np.arange(ROWS)[:, None] % 2
    logs = fit(model, [X, OWN, IDS], random, callbacks=[lg.LeakageMonitor()]).history
    assert logs["leak_auc/direction"][0] == pytest.approx(0.731, abs=0.05)


@pytest.mark.long
def test_replicas_share_draws_and_one_account(tmp_path):
    code = f"""
import tensorflow as tf
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, numpy as np, tf_labelguard as lg
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    x, ids = keras.Input([2]), keras.Input([], dtype="int64")
    guard = lg.LabelDP(keras.layers.Dense(1), epsilon=1, key_file={str(tmp_path / "key")!r}, ledger_ids=100)
    model = keras.Model([x, ids], guard(keras.layers.Dense(2)(x), ids=ids))
    model.compile("adam", lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=True)))
for order, y in (([0, 1, 2, 3], [0, 0, 1, 1]), ([3, 2, 1, 0], [1, 1, 0, 0]), ([0, 1, 2, 3], [1, 0, 1, 1])):
    model.fit([np.ones((4, 2)), np.array(order)], np.array(y), shuffle=False, verbose=0)
    print(guard.spent_epsilon, *guard.privacy_statement().examples_by_look)"""
    assert run_python(code).split() == ["1.0", "4"] * 3
