"""The statement's figures, what our own inputs give away, and the model that the partner may keep."""

import json

import keras
import numpy as np
import pytest
from ctr_models import Received, click_log, deepfm, esmm, fit, loss_for
from reports import reading_party, reports
from sklearn.metrics import roc_auc_score

import tf_labelguard as lg

FEATURES, BOUGHT, CLICKED = click_log(5000)


def test_the_figures_are_what_a_partner_measures(key):
    labels = np.random.default_rng(0).random(200_000) < 0.05
    sent = reports(party := reading_party(key), labels, np.arange(len(labels)))
    statement = party.privacy_statement()
    assert statement.epsilon == 1
    assert statement.max_auc == pytest.approx(roc_auc_score(labels, sent), abs=0.01)
    assert statement.positive_if_reported == pytest.approx(labels[sent].mean(), rel=0.03)
    assert statement.max_tpr_at_1pct_fpr == pytest.approx(
        0.01 * sent[labels].mean() / sent[~labels].mean(), rel=0.03
    )


@pytest.mark.long
def test_it_names_what_crossed_what_shaped_it_and_what_is_public(key):
    model, where = esmm()
    model = lg.protect(model, **where, shadow_inputs="price", ids="example_id", key_file=key)
    model.compile("adam", loss_for("esmm"))
    fit(model, FEATURES, {"bought": BOUGHT, "click": CLICKED})
    document = json.loads(json.dumps(model.privacy_statement().to_dict(), allow_nan=False))
    assert document["tensors"] == ["shared (rows, 16) float32"]
    assert (document["inputs"], document["public"]) == (["item", "site", "price"], ["click"])
    assert document["positive_rate"] == pytest.approx(BOUGHT.mean())
    text = str(model.privacy_statement())
    assert "Epsilon spent: 1." in text and "0.731" in text and "users=" in text
    assert all(assumption in text for assumption in document["assumptions"])
    assert any("price" in assumption for assumption in document["assumptions"])


def test_a_noise_guard_has_no_proof_and_no_shareable_model():
    model, where = deepfm()
    model = lg.protect(model, **where, guard="max-norm")
    statement = model.privacy_statement()
    assert statement.epsilon is None and statement.max_auc == 1 and "no proof" in str(statement)
    assert "bare layer" in str(lg.MaxNormAlignment().privacy_statement())
    with pytest.raises(ValueError, match="Only a guard with a proof"):
        model.shareable()


def sent_with(key, price, **options):
    keras.utils.set_random_seed(0)
    model, where = deepfm()
    model = lg.protect(model, **where, ids="example_id", key_file=key, **options)
    model.compile(keras.optimizers.Adam(0.03), loss_for("deepfm"))
    fit(model, {**FEATURES, "price": price}, BOUGHT, epochs=2, callbacks=[taps := Received()])
    return model, taps.rows()["vectors"].tobytes()


@pytest.mark.long
def test_our_own_inputs_change_no_bit_unless_they_are_named(key):
    prices = FEATURES["price"], 5 * BOUGHT
    (model, first), (_, second) = (sent_with(key, price) for price in prices)
    assert first == second
    assert len({sent_with(key, price, shadow_inputs="price")[1] for price in prices}) == 2

    shareable, (features, bought, _) = model.shareable(), click_log(5000, seed=1)
    assert [x.name for x in shareable.inputs] == ["item", "site"]
    assert not {*map(id, shareable.weights)} & {*map(id, model.head.weights)}
    assert roc_auc_score(bought, shareable.predict(features, batch_size=5000, verbose=0)) > 0.72
    assert shareable.privacy_statement().positive_rate is None
