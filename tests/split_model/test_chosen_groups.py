"""Pooled labels with no groups named."""

import keras
import numpy as np
import pytest
from keras import layers
from scipy.special import expit
from sklearn.metrics import roc_auc_score

import tf_labelguard as lg

ROWS = 8000


def day(number, spread=1.0):
    rng = np.random.default_rng(number)
    features = {
        "shop": rng.choice(list("abcdefgh"), ROWS),
        "amount": spread * rng.normal(size=(ROWS, 1)),
        "visit": rng.integers(10**9, size=ROWS),
        "ours": rng.normal(size=(ROWS, 1)),
        "id": np.arange(ROWS) + number * ROWS,
    }
    truth = expit(2 * np.isin(features["shop"], ["a", "b"]) + features["amount"][:, 0] - 3)
    return features, rng.random(ROWS) < truth, truth


def protected(key):
    keras.utils.set_random_seed(0)
    shop, visit = keras.Input([], dtype="string", name="shop"), keras.Input([], dtype="int64", name="visit")
    amount, ours = keras.Input([1], name="amount"), keras.Input([1], name="ours")
    codes = [layers.StringLookup(vocabulary=list("abcdefgh"))(shop), layers.Hashing(9)(visit)]
    cut = layers.Concatenate(name="cut")([*(layers.Embedding(9, 2)(x) for x in codes), amount])
    plain = keras.Model([shop, visit, amount, ours], layers.Dense(1)(layers.Concatenate()([cut, ours])))
    model = lg.protect(plain, cut="cut", guard="pooled", ids="id", key_file=key)
    model.compile(keras.optimizers.Adam(0.1), keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def test_the_partners_inputs_are_chosen_said_and_kept_for_the_next_day(key, capsys):
    chosen = "As codes: shop. In bins: amount. Left out as nearly unique: visit."
    (features, labels, truth), model = day(0), protected(key)
    model.fit(features, labels, batch_size=500, epochs=3, verbose=0)
    assert chosen in capsys.readouterr().err
    theirs = {name: keras.ops.convert_to_tensor(features[name]) for name in model.partner_inputs}
    assert roc_auc_score(labels, model.shareable()(theirs)) > roc_auc_score(labels, truth) - 0.02

    # Alone, these amounts would get wider bins, and other columns would count the first day's rows again.
    (more, more_labels, _), later = day(1, spread=8.0), protected(key)
    later.prepare(
        {name: np.concatenate([features[name], more[name]]) for name in more}, np.append(labels, more_labels)
    )
    statement = later.privacy_statement()
    assert statement.sum_kl == 0.758 and any(chosen in each for each in statement.assumptions)


def test_inputs_that_are_all_nearly_unique_are_refused(key):
    row = keras.Input([], dtype="int64", name="row")
    plain = keras.Model(row, layers.Dense(1)(layers.Embedding(100, 2, name="cut")(row)))
    model = lg.protect(plain, cut="cut", guard="pooled", ids="id", key_file=key)
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    with pytest.raises(ValueError, match=r"nearly unique: row.*groups="):
        model.fit({"row": np.arange(100), "id": np.arange(100)}, np.arange(100) < 9, verbose=0)
