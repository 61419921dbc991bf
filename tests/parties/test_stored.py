"""What earlier releases stored under `out` goes on.

Each archive holds both sides of a run on generated rows, stopped after three steps unless it is "finished".
Beside them are the results that the release wrote when it went on, and in format 2 the gradients it sent.
In "protocol_1", d173890 spoke that protocol for five of eight steps, and the gradients are by ID number.
"""

import json
import re
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from party_support import command, run_both
from support import TESTS

from tf_labelguard.cli import main
from tf_labelguard.parties.runs._folder import RunStore
from tf_labelguard.parties.runs._passive import PassiveRun
from tf_labelguard.parties.wire._caller import Caller

pytestmark = pytest.mark.usefixtures("no_exports")
GUARDS = {"label_dp": "label-dp:1", "sum_kl": "sum-kl"}


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Returns the options of both sides."""
    monkeypatch.chdir(tmp_path)

    def unpack(name, version):
        with tarfile.open(TESTS / "stored" / f"party_{name}_format_{version}.tar.xz") as archive:
            archive.extractall(filter="tar")
        if version == 1:
            return ["--label=bought", f"--guard={GUARDS[name]}", "--epochs=2", "--batch-size=64"], []
        return list(json.loads(Path("options.json").read_text()).values())

    return unpack


@pytest.fixture
def received():
    """The gradient of each step, as the partner gets it."""
    gradients, call = {}, Caller.call

    def tap(self, method, request):
        reply = call(self, method, request)
        if method == "Step" and reply.rows:
            gradients[f"step_{request.step}"] = np.frombuffer(reply.values, "<f4").reshape(reply.rows, -1)
        return reply

    with mock.patch.object(Caller, "call", tap):
        yield gradients


@pytest.fixture
def first_states():
    """What each side's new run began with."""
    states, save = {}, RunStore.save_checkpoint

    def note(store, step, state):
        if step == 0:
            states[store.folder.parts[0]] = state
        save(store, step, state)

    with mock.patch.object(RunStore, "save_checkpoint", note):
        yield states


def result(side="active"):
    return json.loads(Path(f"{side}.json").read_text())


@pytest.mark.parametrize("name", ["label_dp", pytest.param("pooled", marks=pytest.mark.long)])
def test_a_run_under_a_proof_finishes_with_the_same_reports_and_epsilon(unpack, received, name):
    options, released, sent = unpack(name, 2), result(), np.load("gradients.npz")
    assert run_both(*options) == (0, 0)
    assert sorted(received) == sorted(set(sent) - {"step_0", "step_1"})
    for step, gradient in received.items():
        np.testing.assert_allclose(gradient, sent[step], atol=1e-6 if name == "label_dp" else 1e-3)
    assert result()["run"] == result("passive")["run"] == released["run"]
    assert result()["privacy"]["epsilon"] == pytest.approx(released["privacy"]["epsilon"], rel=1e-3)
    assert result()["runs"][0]["log_loss"] == pytest.approx(released["runs"][0]["log_loss"], abs=1e-3)


@pytest.mark.long
def test_the_reference_model_under_noise_gets_the_recorded_reply_and_finishes(unpack, received):
    options, released = unpack("sum_kl", 2), result()
    assert run_both(*options) == (0, 0)
    np.testing.assert_equal(received["step_2"], np.load("gradients.npz")["step_2"])
    assert (result()["run"], result()["steps"]) == (released["run"], released["steps"])
    assert result()["privacy"]["max_auc"] == 1  # That release did not divide the noise among passes.


@pytest.mark.long
def test_a_finished_day_is_a_parent_and_its_revision_is_kept(unpack, received):
    (ours, theirs), sent = unpack("finished", 2), np.load("gradients.npz")
    assert run_both(ours, theirs) == (0, 0)
    assert not received
    ours.remove("--revision=1")
    assert run_both([*ours, "--warm-start"], [*theirs, "--warm-start"]) == (0, 0)
    assert (result()["settings"]["revision"], result()["privacy"]["epsilon"]) == (1, 1)
    positives = [sum((each[:, -1] < 0).sum() for each in day.values()) for day in (received, sent)]
    assert positives[0] == positives[1]  # The last column goes straight into the logit.


@pytest.mark.long
@pytest.mark.parametrize("name", GUARDS)
def test_a_run_of_format_1_goes_on_from_its_weights_optimizer_and_key(unpack, first_states, name):
    options = unpack(name, 1)
    old = {
        side: dict(np.load(next(Path(side).glob("state/*/checkpoint.npz")))) for side in ("active", "passive")
    }
    keys = [json.loads(path.read_text())["key"] for path in Path().glob("active/state/*/labels.key")]
    assert run_both(*options) == (0, 0)
    for side, state in first_states.items():
        matrices = [values for values in old[side].values() if values.shape == (128, 128)]
        kept = sum(any(np.array_equal(each, new) for new in state.values()) for each in matrices)
        assert kept == 6  # Two layers' kernels, with both moments of Adam. A shadow begins anew.
    assert len(first_states) == 2
    assert result()["privacy"]["epsilon"] == (1 if name == "label_dp" else None)
    assert all(key in Path("active/state/labels.key").read_text() for key in keys)
    assert run_both(*options) == (0, 0)
    assert len(list(Path("active/model").glob("[0-9]"))) == 1


def test_a_run_of_protocol_1_goes_on_from_its_weights_with_the_same_reports(unpack, received, first_states):
    options, sent, rows_of = unpack("protocol_1", 2), np.load("gradients.npz"), {}
    old = {
        side: RunStore(next(Path(side).glob("state/0*"))).checkpoint()[1] for side in ("active", "passive")
    }
    take_step = PassiveRun._take_step

    def note_rows(self, step):
        rows_of[f"step_{step}"] = self._batches.of_step(step).numbers
        take_step(self, step)

    # Under the first reports it makes no difference that every label has changed since.
    header, *lines = Path("active.csv").read_text().splitlines()
    Path("active.csv").write_text("\n".join([header, *(f"{line[:-1]}{1 - int(line[-1])}" for line in lines)]))
    with mock.patch.object(PassiveRun, "_take_step", note_rows):
        assert run_both(*options) == (0, 0)
    for side, state in old.items():
        for values in (each for each in state.values() if each.dtype == np.float32):
            assert any(np.array_equal(values, kept) for kept in first_states[side].values())
    first = dict(zip(sent["numbers"], sent["gradients"][:, -1] < 0, strict=True))
    again = {
        n: row[-1] < 0 for step in received for n, row in zip(rows_of[step], received[step], strict=True)
    }
    assert len(common := first.keys() & again.keys()) > 180
    assert all(first[number] == again[number] for number in common)
    assert (result()["settings"]["epochs"], result()["privacy"]["epsilon"]) == (1, 1)
    run = result()["run"]
    assert run_both(*options) == (0, 0)
    assert result()["run"] == result("passive")["run"] == run
    assert len(list(Path("active/model").glob("[0-9]"))) == 1


@pytest.mark.long
def test_a_run_of_format_1_that_is_not_resumed_still_counts(unpack, capsys):
    ours, theirs = unpack("label_dp", 1)
    assert run_both([*ours, "--run-name=other"], theirs) == (2, 2)
    assert re.search("max.epsilon", capsys.readouterr().err)
    assert run_both([*ours, "--run-name=other", "--max-epsilon=2"], theirs) == (0, 0)
    assert result()["privacy"]["epsilon"] == 2


@pytest.mark.parametrize("name", ["labels.key", "checkpoint.npz", "run.json"])
def test_a_run_of_format_1_with_a_lost_file_is_refused(unpack, capsys, name):
    ours, _ = unpack("label_dp", 1)
    next(Path().glob(f"active/state/*/{name}")).unlink()
    assert main(command("active", "127.0.0.1:0", *ours)) == 2
    assert f"{name} is missing" in capsys.readouterr().err
    assert list(Path().glob("active/state/*/2.step"))
