"""An example's first report stands: under late conversions, other spellings and every route."""

import hashlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from label_dp_support import responses
from reports import LOGITS, reading_party, reports, soft_labels, tapped_model, unit_head

import tf_labelguard as lg
from tf_labelguard._base._ids import HashedIds, id_numbers

ROWS = 4000
IDS = np.arange(ROWS)
LATE = np.random.default_rng(0).random(ROWS) < 0.2


def test_a_late_conversion_changes_no_report_and_teaches_the_served_head(key):
    party = reading_party(key)
    before = reports(party, 0 * LATE, IDS)
    assert (reports(party, LATE, IDS) == before).all()
    assert (reports(reading_party(key), LATE[::-1], IDS[::-1]) == before[::-1]).all()
    assert party.guard.spent_epsilon == 1

    learner = lg.ActiveParty(
        unit_head(), guard="label-dp:1", key_file=key, optimizer=keras.optimizers.SGD(5.0)
    )
    for _ in range(20):
        reports(learner, LATE, IDS)
    rate = float(tf.sigmoid(learner.predict(np.zeros((1, 1), "f")))[0, 0])
    assert rate == pytest.approx(LATE.mean(), abs=0.01)


def test_the_same_check_fails_if_reports_are_not_kept(key, monkeypatch):
    monkeypatch.setattr("tf_labelguard.privacy._ledger.Ledger.add", lambda *_: None)
    party = reading_party(key)
    changed = reports(party, 0 * LATE, IDS) != reports(party, LATE, IDS)
    assert changed[LATE].mean() > 0.5 and not changed[~LATE].any()


def test_rows_of_one_id_send_the_first_rows_report(key):
    ids = np.random.default_rng(0).permutation(ROWS // 8).repeat(8)
    assert (
        reports(reading_party(key), LATE, ids).reshape(-1, 8) == responses(LATE[::8], ids[::8])[:, None]
    ).all()


def test_one_example_under_several_spellings(key):
    party, ids = reading_party(key), np.append(IDS[:-3], [-7, 2**63 - 1, -(2**63)])
    first = reports(party, LATE, ids)
    for form in ("{}", "{}.0", " {} "):
        assert (reports(party, ~LATE, [form.format(number) for number in ids]) == first).all()
    assert (reports(party, ~LATE, HashedIds(id_numbers(ids))) == first).all()
    assert (reports(party, LATE, [f"0{number}" for number in ids]) != first).any()


def test_an_id_is_the_blake2b_digest_of_its_text():
    same = [
        b"",
        b"7.",
        b".0",
        b"-.0",
        b"7.50",
        b"1e3.0",
        "é".encode(),
        *(b"x" * n for n in (127, 128, 129, 300)),
    ]
    plain = {
        **{text: text for text in same},
        b"\t-70.00 ": b"-70",
        b"0.0": b"0",
        2**64 - 1: b"%d" % (2**64 - 1),
    }
    digests = b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in plain.values())
    assert id_numbers([*plain]).tobytes() == digests
    assert id_numbers(np.array([2**64 - 1], np.uint64)).tobytes() == digests[-8:]


@pytest.mark.parametrize(
    "ids, message", [([1.0, 2.0], "floats"), (["a", " "], "empty"), ([1, 2, 3], "one value for each row")]
)
def test_ids_that_name_no_example_are_refused(ids, message, key):
    with pytest.raises(ValueError, match=message):
        reports(reading_party(key), [0, 1], ids)


def test_a_second_look_is_an_independent_draw_that_only_its_rows_pay_for(key):
    party, due = reading_party(key, max_epsilon=2), (IDS < ROWS // 2).astype(int)
    first = reports(party, 0 * LATE, IDS, looks=0 * IDS)
    second = reports(party, LATE, IDS, looks=due)
    assert (second == first)[due == 0].all()
    assert np.mean((second == LATE)[due == 1]) == pytest.approx(0.731, abs=0.03)
    assert abs(np.corrcoef(first[(due == 1) & ~LATE], second[(due == 1) & ~LATE])[0, 1]) < 0.08
    assert (reports(party, LATE, IDS, looks=due) == second).all()
    statement = party.privacy_statement()
    assert (statement.epsilon, statement.examples_by_look) == (2, (ROWS, ROWS // 2))
    for looks, message in ((2 * due, "max_epsilon=2"), (-due, "whole number")):
        with pytest.raises(ValueError, match=message):
            reports(party, LATE, IDS, looks=looks)


def test_the_plain_pieces_and_protect_share_the_keys_first_reports(key):
    randomize = lg.randomize_labels(epsilon=1, ids="id", key_file=key)
    ((_, drawn),) = tf.data.Dataset.from_tensors(({"id": IDS}, 0 * IDS)).map(randomize)
    one_by_one = tf.data.Dataset.from_tensor_slices(({"id": IDS[:20], "x": IDS[:20]}, 1 + 0 * IDS[:20]))
    assert [int(y) for _, y in one_by_one.map(randomize)] == drawn.numpy()[:20].tolist()
    model, tap = tapped_model(key_file=key)
    model.fit({"row": IDS, "id": IDS.astype(str)}, LATE, batch_size=1000, verbose=0)
    assert ((tap.received(ROWS) > 0) == drawn.numpy()).all() and model.guard.spent_epsilon == 1


def test_a_step_that_the_user_compiles_is_refused(key):
    model, tap = tapped_model(key_file=key)
    with pytest.raises(ValueError, match="which XLA cannot"):
        tf.function(model.train_step, jit_compile=True)(({"row": IDS, "id": IDS}, LATE))
    assert not tap.heard()


@pytest.mark.parametrize("guard", [{}, {"guard": "pooled", "groups": "ad"}], ids=["label-dp", "pooled"])
def test_row_numbers_of_another_data_set_and_users_as_ids_are_refused(guard, key):
    def log(seed, ids=IDS):
        rng = np.random.default_rng(seed)
        return {"ad": rng.integers(50, size=ROWS), "mobile": rng.integers(2, size=ROWS), "id": ids}

    inputs = {name: keras.Input([], dtype="int64", name=name) for name in ("ad", "mobile")}
    cut = keras.layers.Add(name="cut")([keras.layers.Embedding(50, 1)(x) for x in inputs.values()])
    model = lg.protect(
        keras.Model(inputs, keras.layers.Dense(1)(cut)), cut="cut", ids="id", key_file=key, **guard
    )
    model.compile("sgd", LOGITS)
    quiet = {"batch_size": 1000, "verbose": 0}
    model.fit(log(0), LATE, **quiet)
    model.fit({**log(0), "ad": log(1)["ad"]}, LATE, **quiet)  # One column was encoded anew.
    with pytest.raises(ValueError, match="row numbers"):
        model.fit(log(1), LATE, **quiet)
    with pytest.raises(ValueError, match="users="):
        model.fit(log(2, 10**9 + IDS // 8), LATE, **quiet)
    model.fit(log(1, IDS.astype(str)), LATE, **quiet)
    assert model.guard.spent_epsilon == model.guard.max_epsilon


def test_both_proofs_add_up_only_for_examples_that_had_both(key):
    groups, party = {"ad": IDS % 9}, reading_party(key, "pooled:0.758")
    reports(reading_party(key), LATE, IDS)
    with pytest.raises(ValueError, match=r"max_epsilon=4\.177"):
        soft_labels(party, LATE, IDS, groups)
    soft_labels(party, LATE, IDS + ROWS, groups)
    assert party.guard.spent_epsilon == lg.pooling.bounds(0.758).epsilon
    party.guard.max_epsilon = 6
    soft_labels(party, LATE, IDS, groups)
    statement = party.privacy_statement()
    assert (statement.epsilon, statement.max_auc) == lg.pooling.bounds(0.758, 1.0)[::2]
