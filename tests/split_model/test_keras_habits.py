"""A protected model behaves as the user's own does."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import tf_labelguard as lg

ROWS = 256
AD = np.arange(ROWS) % 20
PRICE = np.random.default_rng(0).random((ROWS, 1), "float32")
FEATURES, LABELS = {"ad": AD, "price": PRICE, "id": np.arange(ROWS)}, (AD < 5).astype("float32")
LOSS = keras.losses.BinaryCrossentropy(from_logits=True)
QUIET = {"batch_size": 128, "verbose": 0}


def plain_model(on_price=None, pack=dict, optional=False):
    ad, price = keras.Input([], dtype="int64", name="ad"), keras.Input([1], name="price", optional=optional)
    tower = layers.Embedding(20, 4, name="tower")(ad)
    joined = on_price(tower, price) if on_price else tower + layers.Dense(4)(price)
    inputs = {"ad": ad, "price": price} if pack is dict else [price, ad]
    return keras.Model(inputs, layers.Dense(1, name="last")(layers.BatchNormalization()(joined)))


@pytest.fixture
def protect(key):
    def make(model, **options):
        model = lg.protect(model, **{"cut": "tower", "ids": "id", "key_file": key, **options})
        model.compile("adam", LOSS)
        return model

    return make


def test_layers_inputs_and_outputs_are_the_users(protect):
    model = protect(plain := plain_model())
    assert all(model.get_layer(name) is plain.get_layer(name) for name in ("tower", "last"))
    assert (model.inputs, model.output_shape) == (plain.inputs, (None, 1))
    features = {"ad": AD, "price": PRICE}
    assert keras.Model(model.input, model.get_layer("tower").output)(features).shape == (ROWS, 4)
    with pytest.raises(ValueError, match=r"No such layer.*'tower'"):
        model.get_layer("towre")

    rebuilt = keras.Model(model.input, model.output)
    rebuilt.compile("adam", LOSS)
    with pytest.raises(LookupError, match="no guard"):
        rebuilt.train_on_batch(features, LABELS)


@pytest.mark.long
@pytest.mark.parametrize("pack", [dict, list])
def test_keras_own_export_takes_the_users_inputs_and_holds_nothing_of_the_guard(pack, protect, tmp_path):
    model = protect(plain := plain_model(pack=pack))
    model.fit(FEATURES, LABELS, **QUIET)
    model.save(tmp_path / "model.keras")
    keras.saving.load_model(tmp_path / "model.keras").export(tmp_path / "saved", verbose=False)
    served = tf.saved_model.load(str(tmp_path / "saved"))
    rows = {"ad": AD, "price": PRICE} if pack is dict else [PRICE, AD]
    np.testing.assert_allclose(served.serve(rows), plain(rows), atol=1e-6)
    assert len(served.variables) == len(plain.variables)


def test_a_plain_models_weights_are_refused_with_the_cure(protect, tmp_path):
    plain_model().save_weights(tmp_path / "plain.weights.h5")
    with pytest.raises(ValueError, match=r"before lg.protect.*partner_pretrained"):
        protect(plain_model()).load_weights(tmp_path / "plain.weights.h5")


class Gauge(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.total = keras.metrics.Sum(name="gauge")

    def call(self, x):
        self.total.update_state(1.0)
        return x


def test_a_metric_in_a_layer_counts_each_batch_once(protect):
    model = protect(plain_model(lambda tower, price: Gauge()(tower) + price))
    stop = keras.callbacks.EarlyStopping("val_private_loss")
    history = model.fit(
        FEATURES, LABELS, validation_data=(FEATURES, LABELS), callbacks=[stop], **QUIET
    ).history
    assert history["gauge"] == history["val_gauge"] == [2]
    assert model.metrics_names == ["loss", "gauge"]


class AddIfGiven(layers.Layer):
    def call(self, cut, extra=None):
        return cut if extra is None else cut + extra


def test_an_optional_input_stays_optional(protect):
    model = protect(plain := plain_model(AddIfGiven(), optional=True))
    model.fit({**FEATURES, "price": None}, LABELS, **QUIET)
    np.testing.assert_allclose(model({"ad": AD}), plain({"ad": AD, "price": None}), atol=1e-6)


@pytest.mark.parametrize("source", ["arrays", "PyDataset", "generator"])
def test_text_ids_and_an_unused_column_of_dates(source, protect):
    rows = {**FEATURES, "id": np.char.add("order-", FEATURES["id"].astype(str)), "day": AD.astype("M8[D]")}

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return {name: column[index::2] for name, column in rows.items()}, LABELS[index::2]

    batches = Batches() if source == "PyDataset" else (Batches()[index] for index in range(2))
    model = protect(plain_model())
    fit = functools.partial(model.fit, verbose=0, shuffle=False)
    assert (fit(rows, LABELS) if source == "arrays" else fit(batches)).history["epsilon"] == [1]


@pytest.mark.parametrize("jit", [False, pytest.param(True, id="xla")])
def test_a_nan_feature_is_named_before_it_is_learnt(jit, protect):
    model = protect(plain_model())
    model.compile("adam", LOSS, jit_compile=jit)
    with pytest.raises(ValueError, match=r"^The feature 'price' holds NaN"):
        model.fit({**FEATURES, "price": np.where(AD[:, None] == 3, np.nan, PRICE)}, LABELS, **QUIET)
    assert all(np.isfinite(weight).all() for weight in model.get_weights())


def test_a_model_that_fills_in_nan_itself_trains(protect):
    model = protect(plain_model(lambda tower, price: tower + ops.where(ops.isnan(price), 0.0, price)))
    history = model.fit(
        {**FEATURES, "price": np.where(AD[:, None] == 3, np.nan, PRICE)}, LABELS, **QUIET
    ).history
    assert np.isfinite(history["loss"]).all()


def test_a_party_names_a_nan_feature_too(protect):
    party = lg.ActiveParty(protect(plain_model()))
    with pytest.raises(ValueError, match="'price' holds NaN"):
        party.train_step(np.ones((ROWS, 4)), LABELS, features={"price": PRICE * np.nan}, ids=FEATURES["id"])


def test_compiling_again_with_the_same_optimizer_keeps_its_state_and_a_frozen_half_stays(protect):
    model = protect(plain_model())
    model.fit(FEATURES, LABELS, **QUIET)
    model.compile(model.optimizer, LOSS, metrics=["accuracy"])
    assert model.optimizer.partner.iterations == 2
    model.get_layer("tower").trainable = False
    assert not lg.SplitModel.from_config(model.get_config()).get_layer("tower").trainable
    model.compile("sgd", LOSS)
    table, last = (model.get_layer(name).get_weights()[0] for name in ("tower", "last"))
    model.fit(FEATURES, LABELS, **QUIET)
    np.testing.assert_array_equal(model.get_layer("tower").get_weights()[0], table)
    assert (model.get_layer("last").get_weights()[0] != last).any()
