"""An ID's first report stands: under late conversions, shared IDs, other spellings, replicas and XLA."""

import shutil
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from label_dp_support import IDS as STORED_IDS
from label_dp_support import OWN, X, Y, responses
from reports import reading_party, reports
from split import fit, received
from support import TESTS

import tf_labelguard as lg

ROWS = 4000
IDS = np.arange(ROWS)
LATE = np.random.default_rng(0).random(ROWS) < 0.2


def test_a_late_conversion_changes_no_report_and_teaches_the_served_head(tmp_path):
    party = reading_party(tmp_path / "key")
    before = reports(party, 0 * LATE, IDS)
    assert (reports(party, LATE, IDS) == before).all()
    assert (reports(reading_party(tmp_path / "key"), LATE[::-1], IDS[::-1]) == before[::-1]).all()
    assert party.guard.spent_epsilon == 1

    head = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    learner = lg.ActiveParty(
        head, guard="label-dp:1", key_file=tmp_path / "key", optimizer=keras.optimizers.SGD(5.0)
    )
    for _ in range(20):
        reports(learner, LATE, IDS)
    assert float(tf.sigmoid(learner.predict(np.zeros((1, 1), "f")))[0, 0]) == pytest.approx(
        LATE.mean(), abs=0.01
    )


def test_the_same_check_fails_with_no_ledger_and_the_statement_says_so(tmp_path):
    party = reading_party(tmp_path / "key", ledger_ids=0)
    changed = reports(party, 0 * LATE, IDS) != reports(party, LATE, IDS)
    assert changed[LATE].mean() > 0.5 and not changed[~LATE].any()
    assert "ledger_ids=0" in str(party.privacy_statement())


def test_rows_of_one_user_send_the_first_rows_report_and_the_label_holder_is_warned():
    with pytest.warns(RuntimeWarning, match="users and not examples"):
        sent = reports(reading_party(seed=0), LATE, IDS // 8).reshape(-1, 8)
    assert (sent == responses(LATE[::8], IDS[: ROWS // 8])[:, None]).all()


def test_users_are_noticed_across_batches_and_the_warning_never_ends_a_step(caplog):
    party = reading_party(seed=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Many rows share")
        (
            reports(party, 0 * LATE, IDS + ROWS),
            reports(party, LATE, IDS + ROWS),
        )  # Late conversions are no sign.
        assert not caplog.text
        reports(party, LATE, IDS), reports(party, LATE[::-1], IDS)
    assert "users and not examples" in caplog.text


def test_one_example_under_several_spellings():
    party, ids = reading_party(seed=0), np.append(IDS[:-3], [-7, 2**63 - 1, -(2**63)])
    first = reports(party, LATE, ids)
    for form in ("{}", "{}.0", " {} "):
        assert (reports(party, LATE, [form.format(number) for number in ids]) == first).all()
    assert (reports(party, LATE, [f"0{number}" for number in ids]) != first).any()


def test_a_second_look_is_an_independent_draw_that_only_its_rows_pay_for():
    party, due = reading_party(seed=0, max_epsilon=2), IDS < ROWS // 2
    first = reports(party, 0 * LATE, IDS, looks=0 * IDS)
    second = reports(party, LATE, IDS, looks=due)
    assert (second == first)[~due].all()
    assert np.mean((second == LATE)[due]) == pytest.approx(0.731, abs=0.03)
    assert abs(np.corrcoef(first[due & ~LATE], second[due & ~LATE])[0, 1]) < 0.08
    assert (reports(party, LATE, IDS, looks=due) == second).all()
    statement = party.privacy_statement()
    assert (statement.epsilon, statement.examples_by_look) == (2, (ROWS, ROWS // 2))
    with pytest.raises(tf.errors.InvalidArgumentError, match="max_epsilon=2"):
        reports(party, LATE, IDS, looks=2 * due)


def test_the_plain_pieces_share_the_keys_first_reports_and_account(tmp_path):
    randomize = lg.randomize_labels(epsilon=1, ids="id", key_file=tmp_path / "key")
    ((_, drawn),) = tf.data.Dataset.from_tensors(({"id": IDS}, 0 * IDS)).map(randomize)
    party = reading_party(tmp_path / "key")
    assert party.guard.spent_epsilon == 1
    assert (reports(party, LATE, IDS) == drawn.numpy()).all()


def compiled_step(guard):
    @tf.function(jit_compile=True)
    def step(labels, ids):
        cut = tf.zeros([ROWS, 1])
        with tf.GradientTape() as tape:
            tape.watch(cut)
            logits = guard(cut, labels=labels, ids=ids)
        return tape.gradient(logits, cut)[:, 0] < 0

    return lambda labels, ids: step(tf.constant(labels, tf.float32), tf.constant(ids)).numpy()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Many rows share")
def test_a_step_under_the_users_own_xla_shares_first_reports_with_the_host(tmp_path):
    host = reading_party(tmp_path / "key")
    early = reports(host, 0 * LATE, IDS)
    guard = lg.LabelDP(keras.layers.Dense(1, kernel_initializer="ones"), epsilon=1, key_file=tmp_path / "key")
    step = compiled_step(guard)
    with pytest.warns(RuntimeWarning, match=r"guard.check\(\)"):
        assert (step(LATE, IDS) == early).all()
    users = step(LATE, ROWS + IDS // 8)
    assert (users.reshape(-1, 8) == users[::8, None]).all()
    assert np.mean(users[::8] == LATE[::8]) > 0.62  # The first row's label; five standard errors.
    assert (reports(host, ~LATE, ROWS + IDS // 8) == users).all()
    late = reports(host, 0 * LATE, 2 * ROWS + IDS)
    assert (step(LATE, 2 * ROWS + IDS) == late).all()
    assert guard.spent_epsilon == 1


def test_text_and_rounded_ids_get_a_clear_error():
    guard = lg.LabelDP(keras.layers.Dense(1), epsilon=1, seed=0)
    with pytest.raises(ValueError, match="XLA cannot compile text IDs"):
        compiled_step(guard)(LATE, IDS.astype(str))
    x, ids = keras.Input([8]), keras.Input([], dtype="int64")
    model = keras.Model([x, ids], lg.LabelDP(keras.layers.Dense(1), epsilon=1, seed=0)(x, ids=ids))
    model.compile("sgd", lg.with_labels("mse"))
    fit(model, [X, np.arange(len(X), dtype=float)], Y)
    with pytest.raises(tf.errors.InvalidArgumentError, match="IDs arrived as floats"):
        fit(model, [X, 2.0**53 + np.arange(len(X))], Y)


@pytest.mark.long
def test_the_ledger_in_a_stored_models_weights_goes_on(tmp_path):
    def sent(labels, folder):
        folder.mkdir()
        model = keras.saving.load_model(TESTS / "stored" / "label_dp_format_1.keras")
        guard = model.get_layer("guard")
        guard.key_file = shutil.copy(TESTS / "stored" / "label_dp_format_1.key", folder)
        (folder / "label_dp_format_1.key").chmod(0o600)
        keras.utils.set_random_seed(0)
        for layer in guard.shadow.layers:
            layer.rate = 0  # Dropout.
        assert fit(model, [X, OWN, STORED_IDS], labels).history["epsilon"] == [1]
        assert reading_party(guard.key_file, task="another").guard.spent_epsilon == 1
        return received(model)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Many rows share")
        np.testing.assert_array_equal(sent(Y, tmp_path / "same"), sent(1 - Y, tmp_path / "changed"))
