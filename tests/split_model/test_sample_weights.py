"""Weights that the partner knows reach the shadow. No others do."""

import itertools

import keras
import numpy as np
import pytest
from ctr_models import fresh_key
from keras import layers

import tf_labelguard as lg

ROWS = 20_000
RNG = np.random.default_rng(0)
AD = RNG.integers(2, size=ROWS)
CLICKED = (RNG.random(ROWS) < np.where(AD, 0.6, 0.1)).astype("float32")
BOUGHT = CLICKED * (RNG.random(ROWS) < np.where(AD, 0.2, 0.5))
FEATURES = {"ad": AD, "id": np.arange(ROWS)}
LOSS = keras.losses.BinaryCrossentropy(from_logits=True)
PROOFS = pytest.mark.parametrize("guard", ["label-dp:4", "pooled:0.758"])


def protected(guard="label-dp:4", **options):
    keras.utils.set_random_seed(0)
    ad = keras.Input([], dtype="int64", name="ad")
    plain = keras.Model(ad, layers.Dense(1)(layers.Embedding(2, 4, name="cut")(ad)))
    model = lg.protect(plain, cut="cut", guard=guard, ids="id", key_file=fresh_key(), **options)
    model.compile(keras.optimizers.Adam(0.05), LOSS)
    return model


def fit(model, labels=BOUGHT, **options):
    model.fit(FEATURES, labels, **{"batch_size": 2000, "shuffle": False, "verbose": 0, **options})
    return model


def shared_rates(model):
    return np.ravel(keras.ops.sigmoid(model.shareable()({"ad": np.arange(2)})))


@PROOFS
def test_conversions_among_clicks_need_no_label_where_there_was_no_click(guard):
    model = protected(guard, sample_weights="public")
    fit(model, np.where(CLICKED, BOUGHT, np.where(AD, np.nan, -1)), sample_weight=3 * CLICKED, epochs=8)
    np.testing.assert_allclose(shared_rates(model), [0.5, 0.2], atol=0.04)
    np.testing.assert_allclose(np.ravel(keras.ops.sigmoid(model(np.arange(2)))), [0.5, 0.2], atol=0.04)


@pytest.mark.long
@PROOFS
def test_a_row_of_weight_zero_is_reported_only_once_its_label_has_come(guard):
    model = protected(guard, sample_weights="public", groups="ad")  # At first only one ad has labels.
    fit(model, np.where(AD, -1, 0), sample_weight=1.0 - AD)
    fit(model, AD, sample_weight=np.ones(ROWS), epochs=8)
    assert shared_rates(model)[1] > 0.9


@PROOFS
def test_weights_are_refused_until_the_user_says_whose_they_are(guard):
    with pytest.raises(ValueError, match='sample_weights="public"'):
        fit(model := protected(guard), sample_weight=CLICKED)
    assert not model.privacy_statement().epsilon
    with pytest.raises(ValueError, match='sample_weights="public"'):
        lg.ActiveParty(model).train_step(
            np.ones((ROWS, 4)), BOUGHT, ids=FEATURES["id"], sample_weight=CLICKED
        )


@pytest.mark.long
def test_private_weights_and_class_weights_change_no_bit_for_the_partner():
    def table(setting, **options):
        model = protected(sample_weights=setting)
        if setting == "public":  # The step has been traced for public weights.
            fit(model, sample_weight=np.ones(ROWS, "float32"))
        else:
            fit(model)
        return fit(model, **options).partner.get_weights()[0].tobytes()

    by_label, by_class = {"sample_weight": 1 + 9 * BOUGHT}, {"class_weight": {0: 1.0, 1: 10.0}}
    same = [table(None), table("private", **by_label), table(None, **by_class)]
    assert all(a == b for a, b in itertools.pairwise(same))
    assert table("public", **by_class) == table("public") != table("public", **by_label)


def test_an_amount_as_a_label_is_refused_with_the_recipe():
    with pytest.raises(ValueError, match=r"^Labels must be(?s:.*)regression.*buckets"):
        fit(protected(), 10.5 * AD)
    with pytest.raises(ValueError, match=r"regression.*buckets"):
        protected().compile("adam", "mse")


@PROOFS
def test_a_batch_with_no_labelled_row_sends_nothing_and_spends_nothing_more(guard):
    model = fit(protected(guard, sample_weights="public"), sample_weight=CLICKED)
    party, spent = lg.ActiveParty(model), model.privacy_statement().epsilon
    rows = {"ids": np.arange(8) - 8, "groups": {"ad": np.zeros(8, int)}, "sample_weight": np.zeros(8)}
    assert not party.train_step(np.ones((8, 4)), np.full(8, -1), **rows).any()
    assert model.privacy_statement().epsilon == spent
