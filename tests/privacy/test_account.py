"""The account only grows, adds up for each example, and is refused when it has lost anything."""

import contextlib
import errno
import json
import multiprocessing
import os
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from reports import reading_party, reports, tapped_model
from support import TESTS, run_python

import tf_labelguard as lg
from tf_labelguard.privacy import _ledger
from tf_labelguard.privacy._opening import open_account
from tf_labelguard.privacy._randomized_response import Mechanism, Reporter
from tf_labelguard.privacy._rows import Rows

IDS = np.arange(256)
LABELS = IDS % 4 == 0


def report(key, ids=IDS, labels=LABELS, cap=1.0, task="label", account_dir=None):
    """What a new process would record, with no model."""
    account, rows = open_account(key, account_dir), Rows.named({"ids": ids}, len(ids))
    drawn = Reporter(Mechanism(1.0, ((1, 2),), task, 0)).reports(
        account, cap, labels[:, None].astype(int), rows
    )
    account.sync()
    return drawn[:, 0]


def spent(key):
    return lg.LabelDP(epsilon=1, key_file=key).spent_epsilon


def put_back(copy, folder):
    shutil.rmtree(folder)
    shutil.copytree(copy, folder)


def test_the_name_is_the_cap_and_what_costs_nothing_more_is_never_refused(key):
    first = reports(reading_party(key), LABELS, IDS)
    for options in (
        {"guard": "label-dp:0.5"},
        {"guard": "label-dp:1.5"},
        {"task": "signup"},
        {"revision": 1},
    ):
        with pytest.raises(ValueError, match="max_epsilon="):
            reports(reading_party(key, **options), LABELS, IDS)
    reports(reading_party(key, "label-dp:0.5"), LABELS, IDS + 256)  # Other examples.
    assert spent(key) == 1
    for options, total in (({"task": "signup"}, 2), ({"revision": 1}, 3)):
        reports(reading_party(key, max_epsilon=3, **options), LABELS, IDS)
        assert spent(key) == total
    party = reading_party(key)
    assert (reports(party, ~LABELS, IDS) == first).all()
    reports(party, LABELS, IDS + 512)
    assert party.privacy_statement().epsilon == 3


def test_older_weights_refund_nothing_and_a_refusal_ends_fit_in_one_line(key, tmp_path):
    model, tap = tapped_model(key_file=key, looks="look")
    rows = {"row": IDS, "id": IDS, "look": 0 * IDS}
    model.save_weights(tmp_path / "old.weights.h5")
    model.fit(rows, LABELS, batch_size=256, verbose=0)
    model.load_weights(tmp_path / "old.weights.h5")
    tap.heard().clear()
    with pytest.raises(ValueError, match=r"^Some of these examples.*max_epsilon=1,[^\n]*$"):
        model.fit({**rows, "look": 1 + 0 * IDS}, LABELS, batch_size=256, verbose=0)
    assert not tap.heard() and model.guard.spent_epsilon == 1


def _try_to_pay(key, task, start):
    start.wait()
    with contextlib.suppress(ValueError):
        report(key, cap=3, task=task)
        os._exit(0)
    os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_make_one_key_and_cannot_both_spend_the_last_of_a_budget(tmp_path):
    context = multiprocessing.get_context("fork")
    start, key = context.Barrier(8), tmp_path / "key"
    racers = [context.Process(target=_try_to_pay, args=(key, str(n), start)) for n in range(8)]
    for action in ("start", "join"):
        for racer in racers:
            getattr(racer, action)()
    assert sorted(racer.exitcode for racer in racers) == [0] * 3 + [1] * 5
    assert spent(key) == 3


@pytest.mark.long
def test_a_process_that_is_killed_has_recorded_what_it_sent(key):
    code = f"""
import os, keras, numpy as np
from reports import tapped_model
model, tap = tapped_model(key_file={str(key)!r})
def die(*_):
    print(*(tap.received(256) > 0).astype(int), flush=True)
    os._exit(0)
rows = np.arange(256)
stop = keras.callbacks.LambdaCallback(on_train_batch_end=die)
model.fit({{"row": rows, "id": rows}}, 0 * rows, batch_size=256, callbacks=[stop], verbose=0)"""
    sent = np.array(run_python(code, PYTHONPATH=f"{TESTS}:{TESTS.parent}").split(), int)
    assert spent(key) == 1 and (report(key, labels=IDS >= 0) == sent).all()


@pytest.mark.parametrize("damage", ["delete", "truncate", "alter"])
@pytest.mark.parametrize("pattern", ["account.json", "*.journal", "*.sorted"])
def test_a_damaged_file_is_refused(key, damage, pattern, monkeypatch):
    monkeypatch.setattr(_ledger, "JOURNAL_ENTRIES", 200)
    first, _ = report(key), report(key, IDS + 256)
    file = min(Path(f"{key}.account").glob(pattern))
    data = file.read_bytes()
    file.unlink()
    if damage == "truncate":
        file.write_bytes(data[:-16])
    elif damage == "alter" and pattern == "account.json":
        file.write_bytes(data.replace(b"[1.0,", b"[0.5,"))
        assert json.loads(file.read_bytes())["spent"] == [[0.5, 0]]
    elif damage == "alter":
        file.write_bytes(data[:24] + bytes([data[24] ^ 1]) + data[25:])
    with pytest.raises(ValueError, match=r"(missing|damaged|shorter).*start_account"):
        report(key, labels=~LABELS)
    file.write_bytes(data)
    assert (report(key, labels=~LABELS) == first).all()


@pytest.mark.parametrize("witness", ["the key's folder", "a live party", "a state", "a checkpoint"])
def test_an_account_that_was_put_back_is_refused(key, tmp_path, witness):
    folder = Path(f"{key}.account")
    report(key)
    backup = shutil.copytree(folder, tmp_path / "last night")
    if witness == "a checkpoint":
        model, _ = tapped_model(key_file=key)
        model.train_on_batch({"row": IDS, "id": IDS + 256}, LABELS)
        saved = tf.train.Checkpoint(model).save(tmp_path / "checkpoint")
    else:
        reports(party := reading_party(key), LABELS, IDS + 256)
        state = party.state()
    put_back(backup, folder)
    if witness != "the key's folder":
        Path(f"{key}.mark").unlink()
        report(key, np.arange(5000, 6000), np.zeros(1000))  # It has grown past where it was.
    with pytest.raises(ValueError, match=r"is older than.*epsilon=1"):
        if witness == "a checkpoint":
            model, _ = tapped_model(key_file=key)
            tf.train.Checkpoint(model).restore(saved).expect_partial()
            model.train_on_batch({"row": IDS, "id": IDS + 256}, ~LABELS)
        elif witness == "a state":
            reading_party(key).restore(state)
        else:
            reports(party if witness == "a live party" else reading_party(key), ~LABELS, IDS + 256)


@pytest.mark.parametrize("loss", ["the folder", "its files", "all but the key"])
def test_starting_anew_is_a_step_of_its_own_and_is_charged(key, loss):
    first = reports(party := reading_party(key), 0 * LABELS, IDS)
    state, folder = party.state(), Path(f"{key}.account")
    with pytest.raises(ValueError, match="move it away"):
        lg.privacy.start_account(key, epsilon=1)
    shutil.rmtree(folder)
    if loss == "its files":
        folder.mkdir()
    if loss == "all but the key":
        Path(f"{key}.mark").unlink()
    for call in (lambda: report(key), lambda: lg.pool_labels(IDS, LABELS, sum_kl=1, ids=IDS, key_file=key)):
        with pytest.raises(ValueError, match="start_account"):
            call()
    lg.privacy.start_account(key, epsilon=1 if loss == "all but the key" else 0)
    with pytest.raises(ValueError, match="max_epsilon=1"):
        report(key)
    (party := reading_party(key, max_epsilon=2)).restore(state)
    second = reports(party, 0 * LABELS, IDS)
    assert party.guard.spent_epsilon == 2
    assert 0.25 < np.mean(first != second) < 0.55  # So a report that changes says nothing of its label.


def test_a_lost_key_is_not_replaced(key):
    report(key)
    key.unlink()
    with pytest.raises(ValueError, match="is missing"):
        report(key)
    shutil.rmtree(f"{key}.account")  # It is retired.
    assert report(key).shape == (256,) and spent(key) == 1


def test_a_full_disk_sends_nothing_and_loses_nothing(key, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    party = reading_party(key)
    first = reports(party, LABELS, IDS)
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="Free some space"):
        patch.setattr(os, "pwrite", full)
        reports(party, LABELS, IDS + 256)
    assert party.privacy_statement().examples_by_look == (256,)
    assert (reports(party, ~LABELS, IDS) == first).all()


def test_a_key_on_a_read_only_mount_needs_an_account_dir(tmp_path, monkeypatch):
    (mount := tmp_path / "mount").mkdir()
    lg.privacy.start_account(mount / "key", epsilon=0, account_dir=tmp_path / "volume")
    (mount / "key.mark").unlink()
    (mount / "key").chmod(0o440)
    monkeypatch.setattr(os, "access", lambda path, mode: Path(path) != mount)
    with pytest.raises(ValueError, match=r"read-only.*account_dir"):
        report(mount / "key")
    first = report(mount / "key", account_dir=tmp_path / "volume")
    assert (report(mount / "key", labels=~LABELS, account_dir=tmp_path / "volume") == first).all()
    assert [*mount.iterdir()] == [mount / "key"]


def test_only_the_processs_own_group_may_read_a_key(key, monkeypatch):
    key.chmod(0o660)
    report(key)
    key.chmod(0o604)
    with pytest.raises(ValueError, match="chmod 600"):
        report(key)
    key.chmod(0o640)
    monkeypatch.setattr(os, "getegid", lambda: key.stat().st_gid + 1)
    monkeypatch.setattr(os, "getgroups", list)
    with pytest.raises(ValueError, match="chmod 600"):
        report(key)


def test_reports_stand_through_many_merges_in_few_files(key, monkeypatch):
    monkeypatch.setattr(_ledger, "JOURNAL_ENTRIES", 3000)
    days = [day * 4000 + np.arange(4000) for day in range(25)]
    party = reading_party(key)  # It stays open while others merge.
    reports(party, 0 * days[0], days[0])
    first = np.concatenate([report(key, ids, 0 * ids) for ids in days])
    assert (reports(party, np.ones(100_000), np.concatenate(days)) == first).all()
    assert party.privacy_statement().examples_by_look == (100_000,) and spent(key) == 1
    assert len([*Path(f"{key}.account").iterdir()]) <= 3 + 2 * 16


def test_a_merge_that_is_killed_loses_nothing(key, monkeypatch):
    def kill(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(_ledger, "JOURNAL_ENTRIES", 200)
    first = report(key)
    for owner, step in ((_ledger, "new_journal"), (_ledger.Ledger, "remove_other_files")):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, step, kill)
            report(key, IDS + 256)
        assert (report(key, labels=~LABELS) == first).all()


@pytest.mark.long
def test_a_restart_from_a_backup_goes_on_at_no_cost(key, tmp_path):
    def stop(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    rows, heard = {"row": IDS, "id": IDS}, []
    for labels, more in ((LABELS, [keras.callbacks.LambdaCallback(on_epoch_begin=stop)]), (~LABELS, [])):
        model, tap = tapped_model(key_file=key)
        callbacks = [keras.callbacks.BackupAndRestore(tmp_path / "backup"), *more]
        with contextlib.suppress(KeyboardInterrupt):
            model.fit(rows, labels, batch_size=64, epochs=2, callbacks=callbacks, verbose=0)
        heard.append(tap.received(256))
    np.testing.assert_allclose(*heard)
    assert heard[0].all() and spent(key) == 1
