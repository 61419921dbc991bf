"""The account only grows, adds up over all users of a key, and says so when it is damaged."""

import contextlib
import errno
import multiprocessing
import os
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from reports import reading_party, reports
from split import click_data, fit
from support import TESTS, run_python

import tf_labelguard as lg
from tf_labelguard.privacy._account import Account, Cost

X, Y = click_data(256)
IDS, LABELS = np.arange(256), Y[:, 0]


def without_ids(bare, **options):
    layers = [keras.Input([8]), keras.layers.Dense(2, name="cut"), keras.layers.Dense(1)]
    loss = keras.losses.BinaryCrossentropy(from_logits=True)
    if bare:
        guard = lg.LabelDP(layers[2], epsilon=1, **options)
        model = keras.Model(layers[0], guard(layers[1](layers[0])))
    else:
        model = lg.protect(keras.Sequential(layers), cut="cut", **options)
    model.compile("sgd", lg.with_labels(loss))
    return model, guard if bare else model.guard


class Interrupt(keras.callbacks.Callback):
    def __init__(self, epoch):
        super().__init__()
        self.target = epoch

    def on_epoch_begin(self, epoch, logs=None):
        self.now = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.now, batch) == (self.target, 1):
            raise KeyboardInterrupt


both_ways = pytest.mark.parametrize("bare", [False, True], ids=["protect", "layer"])


@both_ways
def test_older_weights_and_an_interrupted_fit_refund_nothing(bare, tmp_path):
    model, guard = without_ids(bare)
    fit(model, X, Y, batch_size=64)
    model.save_weights(tmp_path / "old.weights.h5")
    checkpoint, weights = tf.train.Checkpoint(model).save(tmp_path / "old"), model.get_weights()
    with contextlib.suppress(KeyboardInterrupt):
        fit(model, X, Y, batch_size=64, callbacks=[Interrupt(0)])
    for spent, restore in enumerate(
        [
            lambda: model.load_weights(tmp_path / "old.weights.h5"),
            lambda: tf.train.Checkpoint(model).restore(checkpoint).expect_partial(),
            lambda: model.set_weights(weights),
        ],
        start=3,
    ):
        restore()
        model.train_on_batch(X, Y)
        restore()
        assert guard.spent_epsilon == spent


@pytest.mark.long
def test_an_older_file_refunds_nothing_in_this_process_and_warns_in_another(tmp_path, monkeypatch):
    model, _ = without_ids(False)
    model.train_on_batch(X, Y)
    model.save(tmp_path / "old.keras")
    model.train_on_batch(X, Y)
    assert fit(keras.saving.load_model(tmp_path / "old.keras"), X, Y).history["epsilon"] == [3]
    monkeypatch.setattr("tf_labelguard.privacy._accountant._lineages", {})
    with pytest.warns(RuntimeWarning, match="after they were saved are not counted"):
        fit(keras.saving.load_model(tmp_path / "old.keras"), X, Y)


@pytest.mark.long
@both_ways
def test_a_restart_from_a_backup_counts_the_lost_tries(bare, tmp_path):
    for tries in (1, 2, 3):
        model, guard = without_ids(bare)
        callbacks = [keras.callbacks.BackupAndRestore(tmp_path / "backup"), Interrupt(1 if tries < 3 else 9)]
        with contextlib.suppress(KeyboardInterrupt):
            fit(model, X, Y, batch_size=64, epochs=2, callbacks=callbacks)
        assert guard.spent_epsilon == 1 + tries
    assert not (tmp_path / "backup").exists()


@both_ways
def test_a_data_set_without_ids_gives_a_warning_and_an_assumption(bare):
    model, guard = without_ids(bare)
    with pytest.warns(RuntimeWarning, match="ids="):
        model.fit(tf.data.Dataset.from_tensors((X, Y)).repeat(3), verbose=0, shuffle=False)
    assert any("repeat cannot be seen" in text for text in guard.privacy_statement().assumptions)


@pytest.mark.long
def test_a_private_validation_loss_without_ids_is_paid_for():
    model, guard = without_ids(False)
    fit(model, X, Y, epochs=2, validation_data=(X, Y))
    assert guard.spent_epsilon == 2
    fit(model, X, Y, epochs=2, validation_split=0.5, callbacks=[keras.callbacks.EarlyStopping(patience=9)])
    assert guard.spent_epsilon == 4
    fit(model, X, Y, epochs=2, validation_data=(X, Y), callbacks=[keras.callbacks.EarlyStopping(patience=9)])
    model.evaluate(X, Y, verbose=0)
    assert guard.spent_epsilon == 8


@pytest.mark.filterwarnings("ignore:LabelDP cannot look")
def test_each_gradient_of_a_forward_function_is_paid_for():
    guard, cut = lg.LabelDP(keras.layers.Dense(1), epsilon=1), tf.constant(X)
    forward = tf.function(lambda cut, labels: guard(cut, labels=labels, training=True))
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(cut)
        logits = forward(cut, tf.constant(Y))
    assert len({tape.gradient(logits, cut).numpy().tobytes() for _ in range(3)}) == guard.spent_epsilon == 3


@pytest.mark.long
def test_models_that_share_a_key_add_up_and_share_one_cap(tmp_path):
    for options, total in (({}, 1), ({"task": "signup"}, 2), ({}, 2), ({"revision": 1}, 3)):
        reports(party := reading_party(tmp_path / "key", max_epsilon=3, **options), LABELS, IDS)
        assert party.guard.spent_epsilon == total
    with pytest.raises(ValueError, match="max_epsilon=3"):
        reports(reading_party(tmp_path / "key", max_epsilon=3, revision=2), LABELS, IDS)


def _try_to_pay(folder, name, start):
    start.wait()
    with contextlib.suppress(ValueError):
        Account(folder).pay(name, Cost(1.0), cap=3)
        os._exit(0)
    os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_cannot_both_spend_the_last_of_a_budget(tmp_path):
    context = multiprocessing.get_context("fork")
    start = context.Barrier(8)
    racers = [context.Process(target=_try_to_pay, args=(tmp_path, str(n), start)) for n in range(8)]
    for action in ("start", "join"):
        for racer in racers:
            getattr(racer, action)()
    assert sorted(racer.exitcode for racer in racers) == [0] * 3 + [1] * 5
    assert Account(tmp_path).total().epsilon == 3


@pytest.mark.long
def test_a_process_that_is_killed_has_recorded_what_it_sent(tmp_path):
    code = f"""
import os, numpy as np
from reports import reading_party, reports
party = reading_party({str(tmp_path / "key")!r})
print(*reports(party, np.zeros(256), np.arange(256)).astype(int), flush=True)
os._exit(0)"""
    sent = np.array(run_python(code, PYTHONPATH=f"{TESTS}:{TESTS.parent}").split(), int)
    party = reading_party(tmp_path / "key")
    assert party.guard.spent_epsilon == 1
    assert (reports(party, np.ones(256), IDS) == sent).all()


@pytest.mark.parametrize("damage", ["delete", "truncate", "alter"])
@pytest.mark.parametrize("pattern", ["account.json", "*.reports"])
def test_a_damaged_file_is_refused(tmp_path, damage, pattern):
    (tmp_path / "a").mkdir()
    reports(reading_party(tmp_path / "a" / "key"), LABELS, IDS)
    folder = shutil.copytree(tmp_path / "a", tmp_path / "b")
    (file,) = (folder / "key.account").glob(pattern)
    data = file.read_bytes()
    file.unlink()
    if damage != "delete":
        altered = data.replace(b"1.0", b"0.5") if pattern == "account.json" else data[:-1] + b"\x7f"
        file.write_bytes(data[:-40] if damage == "truncate" else altered[:-9] + b"\x01" + altered[-8:])
    with pytest.raises(ValueError, match=r"missing or damaged.*Restore"):
        reports(reading_party(folder / "key"), LABELS, IDS)


def test_a_full_disk_sends_nothing_and_loses_nothing(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    party = reading_party(tmp_path / "key")
    first = reports(party, LABELS, IDS)
    with (
        monkeypatch.context() as patch,
        pytest.raises(tf.errors.InvalidArgumentError, match="Free some space"),
    ):
        patch.setattr(os, "pwrite", full)
        reports(party, LABELS, IDS + 256)
    assert party.privacy_statement().examples_by_look == (256,)
    assert (reports(party, 1 + 0 * LABELS, IDS) == first).all()


def test_a_key_on_a_read_only_mount_keeps_its_account_elsewhere(tmp_path, monkeypatch):
    (mount := tmp_path / "mount").mkdir()
    first = reports(reading_party(mount / "key"), 0 * LABELS, IDS)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    real_open = os.open

    def read_only(path, flags, *more, **options):
        if flags & (os.O_RDWR | os.O_WRONLY) and str(path).startswith(str(mount)):
            raise OSError(errno.EROFS, "Read-only file system")
        return real_open(path, flags, *more, **options)

    monkeypatch.setattr(os, "open", read_only)
    with pytest.warns(UserWarning, match="read-only, so its account is kept in"):
        assert (reports(party := reading_party(mount / "key"), LABELS, IDS) == first).all()
        reports(reading_party(mount / "key", revision=1), LABELS, IDS)
    assert party.guard.spent_epsilon == 2
    reports(reading_party(mount / "key", account_dir=tmp_path / "named"), LABELS, IDS)
    assert (tmp_path / "named" / "account.json").exists()


def test_a_model_whose_account_folder_was_left_behind_keeps_its_total_and_warns(tmp_path):
    (tmp_path / "here").mkdir(), (tmp_path / "there").mkdir()
    reports(party := reading_party(tmp_path / "here" / "key"), LABELS, IDS)
    moved = reading_party(shutil.copy(tmp_path / "here" / "key", tmp_path / "there"))
    moved.restore(party.state())
    with pytest.warns(RuntimeWarning, match="does not hold"):
        reports(moved, LABELS, IDS)
    assert moved.guard.spent_epsilon == 1


def test_a_million_ids_cost_one_epsilon(tmp_path):
    party, labels = reading_party(tmp_path / "key"), np.arange(100_000) % 2
    for start in range(0, 1_000_000, len(labels)):
        last = reports(party, labels, start + np.arange(len(labels)))
    assert (reports(party, labels | 1, start + np.arange(len(labels))) == last).all()
    assert party.privacy_statement().examples_by_look == (1_000_000,)
    assert party.guard.spent_epsilon == 1


@pytest.mark.parametrize("guard", ["label-dp:1", "pooled:0.758"])
def test_a_key_that_comes_without_its_account_says_so_from_then_on(guard, tmp_path):
    def assumptions_after_a_run(key_file):
        ad = keras.Input([], dtype="int64", name="ad")
        model = keras.Model(ad, keras.layers.Dense(1)(keras.layers.Embedding(4, 2, name="cut")(ad)))
        groups = {"groups": "ad"} if "pooled" in guard else {}
        model = lg.protect(model, cut="cut", guard=guard, ids="id", key_file=key_file, **groups)
        model.compile("sgd", keras.losses.BinaryCrossentropy(from_logits=True))
        fit(model, {"ad": IDS % 4, "id": IDS}, Y)
        return " ".join(model.privacy_statement().assumptions)

    assert "begun after" not in assumptions_after_a_run(tmp_path / "labels.key")
    copy = shutil.copy(tmp_path / "labels.key", tmp_path / "copy.key")
    with pytest.warns(UserWarning, match="had no account"):
        assert "begun after" in assumptions_after_a_run(copy)
    assert "begun after" in assumptions_after_a_run(copy)
