"""Pooled labels behind the shadow, measured on the gradients that reach a tap in the partner's half."""

import ctr_models
import keras
import numpy as np
import pytest
import tensorflow as tf
from ctr_models import BATCH, Received, click_log, fit, fresh_key
from sklearn.metrics import roc_auc_score

import tf_labelguard as lg
from tf_labelguard.pooling import _noise, bounds

SUM_KL = 0.758


def protected(name="dcn", jit_compile=False, **options):
    keras.utils.set_random_seed(0)
    (model, cut), keyed = ctr_models.MODELS[name](), {"ids": "example_id", "key_file": fresh_key()}
    model = lg.protect(
        model, **cut, **{"guard": f"pooled:{SUM_KL}", "groups": ["item", "site"], **keyed, **options}
    )
    model.compile(keras.optimizers.Adam(0.03), ctr_models.loss_for(name), jit_compile=jit_compile)
    return model


def received(model, features, labels, **options):
    fit(model, features, labels, callbacks=[tap := Received()], **options)
    return np.concatenate(list(tap.rows().values()), axis=1)


@pytest.mark.long
@pytest.mark.parametrize("jit_compile", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_partner_learns_and_the_statement_has_the_bounds(jit_compile):
    (features, labels, _), (unseen, truth, _) = click_log(6000), click_log(3000, seed=1)
    model = protected(jit_compile=jit_compile)
    logs = fit(model, features, labels, epochs=3).history
    shareable = model.shareable()
    true_rates = np.bincount(features["item"], labels[:, 0]) / np.bincount(features["item"]).clip(1)
    without_noise = roc_auc_score(truth, true_rates[unseen["item"]])
    assert roc_auc_score(truth, shareable([unseen[x.name] for x in shareable.inputs])) > without_noise - 0.01
    statement, expected = model.privacy_statement(), bounds(SUM_KL)
    assert {name: getattr(statement, name) for name in expected._fields} == expected._asdict()
    assert statement.sum_kl == SUM_KL and logs["epsilon"] == pytest.approx([expected.epsilon] * 3)


@pytest.mark.long
def test_two_label_vectors_with_the_same_noisy_counts_send_bit_identical_gradients(monkeypatch):
    features, labels, _ = click_log(2 * BATCH)
    noisy, add_noise = [], _noise.add_noise
    monkeypatch.setattr(_noise, "add_noise", lambda *given: noisy.append(add_noise(*given)) or noisy[-1])
    first = received(protected(), features, labels, epochs=2)
    monkeypatch.setattr(_noise, "add_noise", lambda *given: noisy.pop(0))
    assert received(protected(), features, 1 - labels, epochs=2).tobytes() == first.tobytes()
    assert first.any() and not noisy
    monkeypatch.undo()
    assert received(protected(), features, 1 - labels, epochs=2).tobytes() != first.tobytes()


@pytest.mark.parametrize(("share_of_variance", "stays_under"), [(1, True), (0.5, False)])
def test_canaries_with_tokens_of_their_own_reach_the_bound_and_pass_it_with_half_the_noise(
    monkeypatch, share_of_variance, stays_under
):
    """The partner sends one embedding for all rows and holds the head still, so only soft labels differ."""
    add_noise = _noise.add_noise
    monkeypatch.setattr(
        _noise, "add_noise", lambda x, variance, rng: add_noise(x, share_of_variance * variance, rng)
    )
    rows = np.arange(20_000)
    head, labels, tokens = (
        keras.Sequential([keras.Input([1]), keras.layers.Dense(1)]),
        rows % 2,
        np.stack([rows] * 8, 1),
    )
    party = lg.ActiveParty(head, guard=f"pooled:{SUM_KL}", key_file=fresh_key())
    party.prepare(lambda: [(labels, {"ids": rows, "groups": tokens})])
    gradient = party.train_step(np.ones((len(rows), 1), "float32"), labels, ids=rows, groups=tokens)
    auc = roc_auc_score(labels, gradient[:, 0])
    auc, bound = max(auc, 1 - auc), party.privacy_statement().max_auc
    assert auc > bound - 0.015 and (auc < bound + 0.012) == stays_under


@pytest.mark.long
def test_one_key_adds_up_releases_and_reports_and_a_restart_is_free(tmp_path):
    features, labels, _ = click_log(BATCH)
    keyed = {"ids": "example_id", "key_file": tmp_path / "labels.key"}
    first = received(protected(**keyed), features, labels)
    model = protected(**keyed)
    assert received(model, features, labels).tobytes() == first.tobytes()
    fit(model, *click_log(BATCH, seed=1)[:2])  # Another day.
    assert model.privacy_statement().sum_kl == SUM_KL
    lg.pool_labels(
        features["site"],
        labels,
        sum_kl=0.1,
        ids=features["example_id"],
        key_file=keyed["key_file"],
        max_epsilon=5,
    )
    with pytest.raises(Exception, match="max_epsilon=5"):
        fit(protected(guard="label-dp:1", groups=None, max_epsilon=5, **keyed), features, labels)
    fit(other := protected(guard="label-dp:1", groups=None, max_epsilon=6, **keyed), features, labels)
    for statement in (model.privacy_statement(), other.privacy_statement()):
        assert (statement.epsilon, statement.max_auc) == pytest.approx(bounds(SUM_KL + 0.1, 1.0)[::2])
    with pytest.raises(ValueError, match="max_epsilon=6"):
        fit(protected(max_epsilon=6, revision=1, **keyed), features, labels)


@pytest.mark.long
def test_a_data_set_with_text_groups_and_a_public_output():
    features, bought, clicked = click_log(4 * BATCH)
    features["name"] = np.char.add("item ", features["item"].astype(str))
    data = tf.data.Dataset.from_tensor_slices((features, {"bought": bought, "click": clicked})).batch(BATCH)
    model = protected("esmm", groups="name")
    losses = model.fit(data, epochs=4, verbose=0, shuffle=False).history["private_loss"]
    assert losses[-1] < losses[0] and model.privacy_statement().sum_kl == SUM_KL


def test_misuse_is_refused():
    features, bought, _ = click_log(BATCH)
    for call, message in [
        (lambda: protected(groups="price"), "your own input 'price'"),
        (lambda: protected().train_on_batch(features, bought), "call prepare"),
        (lambda: fit(protected(looks="site"), features, bought), "raise revision="),
        (lambda: fit(protected(), features, 2 * bought), "Labels must be 0 or 1"),
        (lambda: lg.PooledLabels()(np.ones((2, 2))), "no bare layer"),
    ]:
        with pytest.raises(Exception, match=message):
            call()
    model, _ = ctr_models.esmm()
    model = lg.protect(model, cut="shared", guard="pooled", groups="item")
    with pytest.raises(ValueError, match="one binary label"):
        model.compile("adam", "binary_crossentropy")
