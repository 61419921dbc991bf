"""With users=, the guarantee is for all of a user's labels, over all days."""

import numpy as np
import pytest
import tensorflow as tf
from reports import reading_party, sent, soft_labels, tapped_model
from sklearn.metrics import roc_auc_score

import tf_labelguard as lg
from tf_labelguard.pooling import bounds

USERS, EACH_DAY = 6000, 4
SECRET = np.arange(USERS) % 2
OWNER = np.random.default_rng(0).permutation(np.repeat(np.arange(USERS), EACH_DAY))
ROWS = np.arange(len(OWNER))
GUARDS = {
    "label-dp": {},
    "three rows a user": {"rows_per_user": 3},
    "pooled": {"guard": "pooled:0.758", "groups": "user"},
}


def attack_on_two_days(key, **options):
    """All 8 rows of a user share one secret label, and the partner adds up their gradients."""
    (model, tap), total = tapped_model(key_file=key, **options), np.zeros(USERS)
    for day in range(2):
        features = {"row": ROWS, "id": ROWS + day * len(ROWS), "user": OWNER}
        model.fit(features, SECRET[OWNER], batch_size=4000, epochs=2, verbose=0)
        np.add.at(total, OWNER, tap.received(len(ROWS)))
    return roc_auc_score(SECRET, total), model.privacy_statement()


@pytest.mark.parametrize("name", GUARDS)
def test_an_attack_on_the_sum_of_a_users_rows_stays_within_the_name(name, key):
    auc, statement = attack_on_two_days(key, users="user", **GUARDS[name])
    print(f"{name}: {auc:.4f}")
    assert 0.6 < auc < 0.731 + 0.02  # Three standard errors.
    assert statement.max_auc == pytest.approx(0.731, abs=1e-3) and "one user" in statement.unit


@pytest.mark.parametrize("name", ["label-dp", "pooled"])
def test_the_same_attack_breaks_a_guard_by_example(name, key):
    auc, statement = attack_on_two_days(key, **GUARDS[name])
    assert auc > 0.9 and "users=" in str(statement)


def test_a_users_first_rows_are_reported_at_their_share_and_the_rest_send_nothing(key):
    party, users = reading_party(key, rows_per_user=3), np.arange(40_000) // 2
    days = [sent(party, np.ones(40_000), np.arange(40_000) + day * 40_000, users=users) for day in range(3)]
    assert days[0].all() and days[1][::2].all() and not days[1][1::2].any() and not days[2].any()
    assert np.mean(days[0] < 0) == pytest.approx(1 / (1 + np.exp(-1 / 3)), abs=0.01)
    again = sent(
        reading_party(key, rows_per_user=3),
        np.zeros(40_000),
        np.arange(40_000, 80_000)[::-1],
        users=users[::-1],
    )
    np.testing.assert_array_equal(again[::-1], days[1])
    statement = party.privacy_statement()
    assert (statement.epsilon, statement.examples_by_look) == (1, (60_000,))


def test_a_pipeline_drops_the_rows_that_are_not_reported(key):
    rows = tf.data.Dataset.from_tensor_slices(
        ({"id": np.arange(12), "user": np.arange(12) % 4}, np.zeros(12))
    )
    randomize = lg.randomize_labels(epsilon=1, ids="id", users="user", rows_per_user=2, key_file=key)
    assert [int(x["id"]) for x, _ in rows.batch(5).map(randomize).unbatch()] == [*range(8)]
    with pytest.raises(ValueError, match="batch before map"):
        rows.map(randomize)


def test_a_user_at_the_cap_is_left_out_of_later_counts_and_still_gets_soft_labels(key):
    ad = np.arange(3000) % 3

    def day(number, labels, **options):
        party = reading_party(key, "pooled", **options)
        soft = soft_labels(
            party, labels, np.arange(3000) + 3000 * number, {"ad": ad}, users=np.arange(3000) // 2
        )
        return soft, party.privacy_statement()

    first, _ = day(0, ad == 0)
    second, statement = day(1, ad == 1)
    np.testing.assert_array_equal(second, first)
    assert statement.sum_kl == 0.758 and first[ad == 0].min() > 0.9
    third, statement = day(2, ad == 1, max_epsilon=bounds(2 * 0.758).epsilon)
    assert statement.sum_kl == 2 * 0.758 and third[ad == 1].mean() == pytest.approx(0.5, abs=0.05)
    with pytest.raises(ValueError, match=r"users.*max_epsilon"):
        day(3, ad == 1, revision=1)


@pytest.mark.parametrize("by_user_first", [False, True])
def test_a_key_has_one_unit(by_user_first, key):
    ids, party = np.arange(8), reading_party(key, max_epsilon=9)
    sent(party, ids % 2, ids, users=ids // 2 if by_user_first else None)
    with pytest.raises(ValueError, match="users="):
        sent(party, ids % 2, ids + 8, users=None if by_user_first else ids // 2)
