"""The two parties with no transport."""

import keras
import numpy as np
import pytest
from ctr_models import fresh_key
from split import click_data, head
from support import norm_leak

import tf_labelguard as lg
from tf_labelguard._base._ids import HashedIds, id_numbers

X, Y = click_data()


def built_head():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input([8]), head()])


def test_sending_unguarded_gradients_takes_an_explicit_setting():
    for guard in (None, lg.LeakageTap(), lg.SumKLNoise(enabled=False)):
        with pytest.raises(ValueError, match="unguarded=True"):
            lg.ActiveParty(built_head(), guard=guard)
    assert norm_leak(lg.ActiveParty(built_head(), unguarded=True).train_step(X, Y), Y) > 0.95


@pytest.mark.long
@pytest.mark.parametrize("kind", ["max-norm", "sum-kl", "label-dp"])
def test_each_guard_protects_and_resumes_from_its_state(kind, key):
    def party():
        if kind == "label-dp":
            return lg.ActiveParty(
                lg.LabelDP(built_head(), epsilon=0.5, key_file=key), monitor=lg.LeakageMonitor()
            )
        guard = (lg.SumKLNoise if kind == "sum-kl" else lg.MaxNormAlignment)(seed=0)
        return lg.ActiveParty(built_head(), guard=guard, monitor=lg.LeakageMonitor())

    first, second, ids = party(), party(), np.arange(len(X))
    sent = first.train_step(X, Y, ids=ids)
    assert sent.any() and norm_leak(sent, Y) < 0.75
    assert first.monitor.flush().leaks["norm"].auc == pytest.approx(norm_leak(sent, Y), abs=1e-6)
    second.restore(first.state())
    negatives = np.flatnonzero(Y == 0)[:900]  # Their noise comes from the running statistics.
    after = [each.train_step(X[negatives], Y[negatives], ids=negatives) for each in (first, second)]
    np.testing.assert_array_equal(*after)


def test_label_dp_refuses_a_monitor_that_stops_training():
    monitor = lg.LeakageMonitor(budget=0.7, on_breach="stop")
    with pytest.raises(ValueError, match="true labels decide"):
        lg.ActiveParty(lg.LabelDP(built_head(), epsilon=1, key_file=fresh_key()), monitor=monitor)
    assert lg.ActiveParty(built_head(), guard=lg.SumKLNoise(), monitor=monitor).train_step(X, Y).any()


def test_a_party_clips_each_head_apart():
    def sent(offset):  # It moves only the served head's gradient.
        guard = lg.LabelDP(built_head(), epsilon=1, key_file=fresh_key())
        guard.head.layers[-1].layers[-1].bias.assign([offset])
        optimizer = keras.optimizers.SGD(1.0, global_clipnorm=0.01)
        party = lg.ActiveParty(guard, optimizer=optimizer)
        return [party.train_step(X, Y, ids=np.arange(len(X))) for _ in range(2)]

    np.testing.assert_array_equal(sent(0.0), sent(3.0))


def test_under_mixed_precision_the_partner_gets_unscaled_gradients(mixed_precision):
    plain = lg.ActiveParty(built_head(), unguarded=True).train_step(X, Y)
    mixed_precision("mixed_float16")
    half = lg.ActiveParty(built_head(), unguarded=True).train_step(X, Y)
    assert half.dtype == np.float32
    np.testing.assert_allclose(half, plain, atol=0.01 * np.abs(plain).max())


def test_bad_matrices_are_refused_and_change_nothing():
    active, passive = lg.ActiveParty(built_head(), guard=lg.SumKLNoise()), lg.PassiveParty(built_head())
    before = active.state()
    for bad, message in (
        (X[:, :3], "shape"),
        (X.astype(int), "floats"),
        (X * np.nan, "NaN"),
        (X * 1e30, "beyond"),
    ):
        with pytest.raises(ValueError, match=message):
            active.train_step(bad, Y)
    np.testing.assert_equal(active.state(), before)
    with pytest.raises(ValueError, match="embed first"):
        passive.apply(X)
    passive.embed(X)
    with pytest.raises(ValueError, match="shape"):
        passive.apply(X)


def test_the_private_loss_trains_nothing_and_hashed_ids_are_the_same_examples(key):
    party, ids = lg.ActiveParty(built_head(), guard="label-dp:1", key_file=key), np.arange(len(X))
    weights, first = party.shareable_head.get_weights(), party.private_loss(X, Y, ids=ids)
    assert party.private_loss(X, 1 - Y, ids=HashedIds(id_numbers(ids))) == first  # The first reports stand.
    np.testing.assert_equal(party.shareable_head.get_weights(), weights)
    for _ in range(5):
        party.train_step(X, Y, ids=ids)
    assert party.private_loss(X, Y, ids=ids) < first and party.privacy_statement().epsilon == 1


def test_a_mask_that_would_not_cross_is_refused():
    half = keras.Sequential([keras.Input([3], dtype="int32"), keras.layers.Embedding(4, 2, mask_zero=True)])
    with pytest.raises(ValueError, match="Make the mask an output"):
        lg.PassiveParty(half).embed(np.ones((2, 3), "int32"))


class ByName(keras.Model):
    def call(self, inputs):
        cut, own = inputs
        return cut["a"] + 2 * cut["b"] + own


def test_each_part_of_a_cut_gets_its_own_gradient_in_any_structure():
    inputs, one = [keras.Input([1], name=name) for name in "ba"], np.ones((4, 1), "float32")
    functional = lg.ActiveParty(keras.Model(inputs, 2 * inputs[0] + inputs[1]), cut_tensors=2, unguarded=True)
    (subclassed := ByName())([{"a": one, "b": one}, one])
    as_list = functional.train_step([one, one], one)
    for sent in (
        dict(zip("ba", as_list, strict=True)),
        functional.train_step({"a": one, "b": one}, one),
        lg.ActiveParty(subclassed, unguarded=True).train_step({"b": one, "a": one}, one, features=0 * one),
    ):
        np.testing.assert_allclose(sent["b"], 2 * sent["a"])
        np.testing.assert_allclose(sent["a"], (1 / (1 + np.exp(-3 * one)) - 1) / 4, rtol=1e-5)
