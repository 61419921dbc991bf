"""A protected model under each way of training that Keras offers."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from ctr_models import (
    BATCH,
    MODELS,
    Received,
    click_log,
    deepfm,
    din,
    fit,
    fresh_key,
    labels_for,
    loss_for,
    seeded,
)
from support import TESTS, norm_leak, run_python

import tf_labelguard as lg

FEATURES, BOUGHT, CLICKED = click_log(2 * BATCH)
LOSS = loss_for("deepfm")


def twin_labels():
    """Other true labels that have the same reports."""

    def reports(labels):
        randomise = lg.randomize_labels(epsilon=1, ids="example_id", key_file=fresh_key())
        return randomise(tf.nest.map_structure(tf.constant, FEATURES), tf.constant(labels))[1].numpy()

    twins = np.where(reports(BOUGHT) == reports(1 - BOUGHT), 1 - BOUGHT, BOUGHT)
    assert np.mean(twins != BOUGHT) > 0.3
    return twins


def protected(build=deepfm, guard="label-dp:1", **options):
    keras.utils.set_random_seed(0)
    model, where = build()
    options = {"ids": "example_id", "sample_weights": "private", **seeded(guard), **options}
    return lg.protect(model, **where, guard=guard, **options)


def weights_of(model):
    return {weight.path: weight.numpy() for weight in model.trainable_weights}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "policy"), [("din", "float32"), ("esmm", "float32"), ("deepfm", "mixed_float16")]
)
def test_with_the_guard_off_it_is_the_users_own_model_step_for_step(name, policy, mixed_precision):
    mixed_precision(policy)
    labels, runs = labels_for(name, BOUGHT, CLICKED), []
    for split in (False, True):
        keras.backend.clear_session(free_memory=False)
        mixed_precision(policy)
        keras.utils.set_random_seed(0)
        model, where = MODELS[name]()
        for layer in model.layers:
            if isinstance(layer, keras.layers.Embedding):
                layer.embeddings.regularizer = keras.regularizers.L2(0.01)
        trained = lg.protect(model, **where, guard="none") if split else model
        trained.compile(keras.optimizers.Adam(0.01, global_clipnorm=0.05), loss_for(name))
        features = {key: FEATURES[key] for key in model.input}
        runs.append(
            [
                (trained.train_on_batch(features, labels, return_dict=True), weights_of(model))
                for _ in range(3)
            ]
        )
    rounding = 1e-6 if policy == "float32" else 2e-4  # Sums go in another order. A step moves by 0.01.
    for (logs, weights), (split_logs, split_weights) in zip(*runs, strict=True):
        assert split_logs == pytest.approx(logs, rel=1e-5)
        for path, value in weights.items():
            np.testing.assert_allclose(split_weights[path], value, atol=rounding, err_msg=path)


def several_optimizers():
    tables = keras.optimizers.Ftrl(0.1, global_clipnorm=0.01)
    choice = keras.optimizers.OptimizerMap(
        keras.optimizers.SGD(0.5, global_clipnorm=0.01), {".*embeddings": tables}
    )
    return keras.optimizers.MultiOptimizer(choice)


def sent_bits(labels, way, callbacks=()):
    model, options = protected(), {"epochs": 2}
    optimizer = keras.optimizers.Adam(0.05, global_clipnorm=0.01)
    if way == "several optimizers":
        optimizer = several_optimizers()
    if way == "float16":  # With these weights the served head overflows at every scale.
        optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 2.0**20)
        options = {"epochs": 4, "sample_weight": 1 + 1e4 * labels.mean() ** 8 * labels[:, 0]}
    if way == "early stopping":
        callbacks = [
            keras.callbacks.ReduceLROnPlateau(patience=1),
            keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
        ]
        options = {"epochs": 30, "validation_split": 0.5}
    model.compile(optimizer, LOSS, jit_compile=way == "xla")
    history = fit(model, FEATURES, labels, callbacks=[taps := Received(), *callbacks], **options).history
    sent = np.hstack(list(taps.rows().values()))
    assert np.isfinite(sent[-BATCH:]).all() and sent[-BATCH:].any()
    assert history["epsilon"][-1] == 1
    if way == "early stopping":
        assert len(history["val_private_loss"]) < 30 and history["learning_rate"][-1] < 0.01
        assert callbacks[1].monitor == "val_loss"
    return sent.tobytes() + b"".join(w.numpy().tobytes() for w in model.partner.weights), history["loss"]


@pytest.mark.long
@pytest.mark.parametrize("way", ["global_clipnorm", "several optimizers", "float16", "early stopping", "xla"])
def test_labels_whose_reports_agree_send_identical_bits(way, mixed_precision):
    if way == "several optimizers" and not hasattr(keras.optimizers, "MultiOptimizer"):
        pytest.skip("this Keras has no MultiOptimizer")
    if way == "float16":
        mixed_precision("mixed_float16")
    (first, loss), (second, other_loss) = sent_bits(BOUGHT, way), sent_bits(twin_labels(), way)
    assert first == second
    assert loss != other_loss


@pytest.mark.long
def test_the_same_check_fails_when_one_optimizer_clips_both_sides(monkeypatch):
    monkeypatch.setattr("tf_labelguard.split._optimizer.fresh_copy", lambda optimizer: optimizer)
    assert sent_bits(BOUGHT, "global_clipnorm")[0] != sent_bits(twin_labels(), "global_clipnorm")[0]


def test_a_callback_of_the_users_may_read_true_figures_or_steer_but_not_both():
    class Stop(keras.callbacks.Callback):
        def __init__(self, when):
            super().__init__()
            self.when = when

        def on_epoch_end(self, epoch, logs=None):
            if self.when(logs):
                self.model.stop_training = True
                self.model.optimizer.learning_rate = 0.5

    model = protected()
    model.compile(keras.optimizers.SGD(0.25), LOSS)
    with pytest.warns(RuntimeWarning, match="undone"):
        assert (
            len(fit(model, FEATURES, BOUGHT, epochs=2, callbacks=[Stop(lambda logs: dict(logs))]).epoch) == 2
        )
    assert model.optimizer.partner.learning_rate == 0.25
    assert (
        len(fit(model, FEATURES, BOUGHT, epochs=2, callbacks=[Stop(lambda logs: logs["epsilon"])]).epoch) == 1
    )
    assert model.optimizer.partner.learning_rate == model.optimizer.shadow.learning_rate == 0.5


def test_a_rate_cannot_follow_a_true_figure_that_was_read_beside_the_logs(tmp_path):
    model, history = protected(), keras.callbacks.History()
    model.compile(keras.optimizers.SGD(0.25), LOSS)

    def rate_after(read):
        def schedule(epoch, rate):
            if epoch:
                read()
            return 0.125 if epoch else rate

        callbacks = [history, keras.callbacks.LearningRateScheduler(schedule)]
        fit(model, FEATURES, BOUGHT, epochs=2, callbacks=callbacks)
        return model.optimizer.partner.learning_rate

    for read in (
        lambda: history.history["loss"],
        lambda: model.history.history["loss"],
        model.get_metrics_result,
        lambda: model.test_on_batch(FEATURES, BOUGHT),
        lambda: model.predict(FEATURES, verbose=0),
    ):
        with pytest.warns(RuntimeWarning, match="undone"):
            assert rate_after(read) == 0.25
    assert rate_after(lambda: (history.history["private_loss"], model.save(tmp_path / "m.keras"))) == 0.125
    assert type(history.history) is dict


@pytest.mark.parametrize("figure", ["loss", "private_loss"])
def test_only_a_private_figure_can_put_weights_back(figure):
    model = protected()
    model.compile(keras.optimizers.SGD(0.25), LOSS)
    fit(model, FEATURES, BOUGHT)
    kept, before = model.get_weights(), model.partner.get_weights()
    roll_back = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: logs[figure] and model.set_weights(kept)
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(model, FEATURES, BOUGHT, callbacks=[roll_back])
    is_back = all(map(np.array_equal, before, model.partner.get_weights()))
    was_warned = any("undone" in str(each.message) for each in caught)
    assert (is_back, was_warned) == (figure == "private_loss", figure == "loss")


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.callbacks.EarlyStopping("val_auc", mode="max"),
        lambda: keras.callbacks.ModelCheckpoint("best.keras", "val_auc", save_best_only=True),
        keras.callbacks.TerminateOnNaN,
        lambda: lg.LeakageMonitor(budget=0.8, on_breach="stop"),
    ],
)
def test_callbacks_that_true_labels_could_steer_are_refused(make):
    model = protected()
    model.compile("adam", LOSS, metrics=["auc"])
    with pytest.raises(ValueError, match="true labels"):
        fit(model, FEATURES, BOUGHT, callbacks=[make()])
    assert model.privacy_statement().epsilon == 0


@pytest.mark.long
def test_text_ids_under_xla_with_the_monitor_and_a_data_set():
    model = protected(din)
    model.compile("adam", LOSS, metrics=["auc"], jit_compile=True, steps_per_execution=2)
    features = {**FEATURES, "example_id": tf.strings.as_string(FEATURES["example_id"])}
    rows = tf.data.Dataset.from_tensor_slices((features, BOUGHT, np.ones(2 * BATCH))).batch(BATCH)
    logs = model.fit(
        rows, validation_data=rows, verbose=0, shuffle=False, callbacks=[lg.LeakageMonitor()]
    ).history
    assert model.jit_compile and model.guard.last_path == "portable"
    assert 0.6 < logs["leak_auc/direction"][0] < 0.85 and logs["epsilon"] == [1]
    assert len(model.evaluate(rows, verbose=0)) == 2
    np.testing.assert_allclose(model.predict(rows, verbose=0), model(FEATURES), atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("guard", ["label-dp:1", "sum-kl"])
@pytest.mark.parametrize("jit", [False, True])
def test_bad_labels_raise_before_anything_learns(guard, jit):
    model = protected(guard=guard)
    model.compile("adam", LOSS, jit_compile=jit)
    before = weights_of(model.partner)
    with pytest.raises(tf.errors.InvalidArgumentError, match="0 or 1"):
        fit(model, FEATURES, 2 * BOUGHT - 1)
    np.testing.assert_equal(weights_of(model.partner), before)


def test_a_tape_of_the_users_gets_no_gradient_for_the_partner():
    model = protected()
    with tf.GradientTape() as tape:
        loss = LOSS(BOUGHT, model(FEATURES, training=True))
    with pytest.raises(LookupError, match="no guard"):
        tape.gradient(loss, model.partner.trainable_variables)


def with_lookups():
    word, city = (keras.Input([], dtype="string", name=name) for name in ("word", "city"))
    vectors = [
        keras.layers.Embedding(4, 4, name=f"{x.name}_vector")(
            keras.layers.StringLookup(vocabulary=list("abc"))(x)
        )
        for x in (word, city)
    ]
    return keras.Model([word, city], keras.layers.Dot(1)(vectors)), {"cut": "word_vector"}


@pytest.mark.long
@pytest.mark.parametrize("shadow_inputs", [(), "city"])
def test_a_keras_file_resumes_with_its_optimizers_and_account(tmp_path, shadow_inputs):
    words = tf.constant(np.where(BOUGHT[:, 0] == 1, "a", "b"))
    features = {"word": words, "city": words[::-1], "example_id": tf.constant(FEATURES["example_id"])}
    rows = tf.data.Dataset.from_tensor_slices((features, BOUGHT)).batch(BATCH)
    model = protected(with_lookups, key_file=tmp_path / "key", shadow_inputs=shadow_inputs)
    model.compile(keras.optimizers.Adam(0.1), LOSS, metrics=["auc"])
    model.fit(rows, verbose=0, shuffle=False)
    model.save(tmp_path / "model.keras")
    again = keras.saving.load_model(tmp_path / "model.keras")
    before = model.partner.get_weights()[-1]
    for each in (model, again):
        assert each.fit(rows, verbose=0, shuffle=False).history["epsilon"] == [1]
    assert (model.partner.get_weights()[-1] != before).any()  # Even through a product with a hidden input.
    np.testing.assert_equal(again.get_weights(), model.get_weights())


@pytest.mark.long
def test_the_whole_each_half_and_the_shareable_model_export(tmp_path):
    model = protected(din)
    model.compile("adam", LOSS)
    fit(model, FEATURES, BOUGHT)
    features = {name: FEATURES[name][:8] for name in model.declared_inputs()}
    cut = dict(zip(model.cut_specs, map(np.asarray, model.partner(features)), strict=True))
    assert list(cut) == ["clicked_before", "candidate", "clicked_before_mask", "candidate_mask"]
    theirs, for_head = {n: features[n] for n in model.partner_inputs}, {**cut, "price": features["price"]}
    np.testing.assert_allclose(model.head(for_head), model(features), atol=1e-6)
    parts = [(model, features), (model.partner, theirs), (model.head, for_head), (model.shareable(), theirs)]
    for index, (part, examples) in enumerate(parts):
        folder = lg.serving.export(part, tmp_path / str(index), examples)
        serve = tf.saved_model.load(str(folder)).signatures["serving_default"]
        specs = serve.structured_input_signature[1]
        assert set(specs) == set(examples)
        served = serve(**{name: tf.cast(examples[name], spec.dtype) for name, spec in specs.items()})
        wanted = np.asarray(keras.tree.flatten(part(examples))[0])
        assert any(x.shape == wanted.shape and np.allclose(x, wanted, atol=1e-5) for x in served.values())


@keras.saving.register_keras_serializable("tests")
class Bottom(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.table = keras.layers.Embedding(40, 4)

    def call(self, features):
        assert set(features) == {"item"}
        return self.table(features["item"])


@keras.saving.register_keras_serializable("tests")
class Top(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = keras.layers.Dense(1)

    def call(self, inputs):
        return self.dense(tf.concat(inputs, 1))


@pytest.mark.long
def test_two_subclassed_halves(tmp_path):
    keras.utils.set_random_seed(0)
    features = {name: FEATURES[name] for name in ("item", "price", "example_id")}
    model = lg.SplitModel(
        Bottom(), Top(), guard="label-dp:2", own_inputs="price", ids="example_id", key_file=fresh_key()
    )
    model.compile(keras.optimizers.Adam(0.1), LOSS, metrics=[keras.metrics.AUC(from_logits=True, name="auc")])
    history = fit(model, features, BOUGHT, epochs=15).history
    assert history["auc"][-1] > 0.7 and history["epsilon"][-1] == 2
    model.save(tmp_path / "model.keras")
    np.testing.assert_array_equal(
        keras.saving.load_model(tmp_path / "model.keras")(features), model(features)
    )
    assert model.shareable()({"item": features["item"]}).shape == (2 * BATCH, 1)


@pytest.mark.long
def test_eager_steps_on_arrays_with_numpy_text_as_ids():
    model = protected(din)
    model.compile("adam", LOSS, run_eagerly=True)
    features = {**FEATURES, "example_id": FEATURES["example_id"].astype(str)}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(destroy the mask|expected structure)")
        model.train_on_batch(features, BOUGHT)
        fit(model, features, BOUGHT, validation_data=(features, BOUGHT))
        model.shareable()({name: FEATURES[name] for name in model.partner_inputs})
    assert model.privacy_statement().examples_by_look == (len(BOUGHT),)


@pytest.mark.long
def test_a_sequential_model_on_a_plain_array():
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(4, name="cut"), keras.layers.Dense(1)])
    model = lg.protect(model, cut=model.layers[0], ids="id", key_file=fresh_key())
    model.compile("adam", LOSS)
    with pytest.raises(ValueError, match="ids= names 'id'"):
        fit(model, FEATURES["price"], BOUGHT)
    rows = {"any name": FEATURES["price"], "id": FEATURES["example_id"]}
    assert fit(model, rows, BOUGHT, epochs=2).history["epsilon"] == [1, 1]
    assert model.predict(FEATURES["price"], verbose=0).shape == BOUGHT.shape


@pytest.mark.long
def test_fit_and_the_two_parties_train_the_same_weights():
    joined, split = protected(din), protected(din)
    joined.compile("adam", LOSS)
    active, passive = lg.ActiveParty(split), lg.PassiveParty(split)
    weights = 1 + BOUGHT[:, 0]
    for _ in range(3):
        joined.train_on_batch(FEATURES, BOUGHT, weights)
        options = {"features": FEATURES, "ids": FEATURES["example_id"], "sample_weight": weights}
        sent = active.train_step(passive.embed(FEATURES), BOUGHT, **options)
        passive.apply(sent)
    assert [part is None for part in sent] == [False, False, True, True]
    assert norm_leak(sent[1], BOUGHT) < 0.8
    for ours, theirs in zip(joined.trainable_weights, split.trainable_weights, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-5)


@pytest.mark.long
def test_two_replicas_train_the_same_weights_as_one():
    code = """
import tensorflow as tf
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2)
import keras, numpy as np, tf_labelguard as lg
from ctr_models import click_log, deepfm, fit, fresh_key, loss_for
features, labels, _ = click_log(500)
weights, sent = [], []
for strategy in (tf.distribute.get_strategy(), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])):
    with strategy.scope():
        model, where = deepfm()
        model = lg.protect(model, **where, ids="example_id", key_file=fresh_key())
        model.compile(keras.optimizers.SGD(0.5), loss_for("deepfm"))
        party = lg.ActiveParty(model, optimizer="sgd")
    rng = np.random.default_rng(0)
    for weight in model.trainable_weights:
        weight.assign(rng.normal(size=weight.shape).astype("f") / 4)
    assert fit(model, features, labels, epochs=2).history["epsilon"] == [1, 1]
    weights.append(np.concatenate([np.ravel(weight.numpy()) for weight in model.trainable_weights]))
    cut = [rng.normal(size=(500, *spec.shape[1:])) for spec in model.cut_specs.values()]
    sent.append(party.train_step(cut, labels, features=features, ids=features["example_id"])[0])
print(np.abs(weights[0] - weights[1]).max(), np.abs(sent[0] - sent[1]).max() / np.abs(sent[0]).max())"""
    assert max(map(float, run_python(code, PYTHONPATH=f"{TESTS}:{TESTS.parent}").split())) < 1e-4
