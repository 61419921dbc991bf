"""One key and one account for each `out`, and state that cannot be damaged unseen."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from party_support import Active, Killed, Partner, kill_at, reports, rows, small_head, small_partner

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties.runs._folder import RunStore
from tf_labelguard.parties.runs._record import Answered, Record
from tf_labelguard.parties.wire._caller import Caller

pytestmark = pytest.mark.usefixtures("no_exports")


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-2]),
    "altered": flip_a_byte,
}


def fail_at(active, partner, step):
    """Raises the active party's error, once it is certain that the step got no reply."""
    partner.caller = Caller(active.address, None, 120)
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(partner.step, step)
        try:
            active.result()
        finally:
            partner.caller.close()
            assert asked.exception()


def damaged_copies(out, copy, but):
    """Yields each file's path, while that one file is damaged in a fresh copy of `out`."""
    for file in sorted(path for path in out.glob("state/**/*") if path.is_file() and path.stat().st_size):
        for damage in DAMAGE.values() if file.name not in but else ():
            shutil.rmtree(copy, ignore_errors=True)
            damage(path := shutil.copytree(out, copy) / file.relative_to(out))
            yield path


@pytest.mark.long
@pytest.mark.parametrize(("guard", "match"), [("sum-kl", "partner"), ("label-dp:1", "exact")])
def test_no_damage_to_one_file_gets_a_step_answered_twice(tmp_path, guard, match):
    options, head = {"guard": guard, "match": match, "checkpoint_every": 2, "epochs": 2}, small_head()
    with Active(tmp_path / "out", **options) as active:
        partner = Partner(active, match=match)
        replies = [partner.step(step) for step in range(4)]

    def answer_step_3(out):
        with Active(out, model=head, **options) as active:
            fail_at(active, partner, 3)  # The account's reports are read only when a step needs them.

    refused = set()
    for path in damaged_copies(
        tmp_path / "out", tmp_path / "copy", but=("sent", "mark.json", "labels.key.mark")
    ):
        with pytest.raises(InputError, match=r"[Rr]estore|Put back|of another key") as error:
            answer_step_3(tmp_path / "copy")
        assert path.name in str(error.value)
        assert "another `out`" not in str(error.value)
        refused.add(path.name)
    assert refused >= {"run.json", "checkpoint.npz", "answered", "2.step", "3.step"}
    assert refused >= ({"examples"} if match == "partner" else {"labels.key", "account.json"})
    with Active(tmp_path / "out", **options) as active:
        assert Partner(active, match=match).step(3) == replies[3]


def test_an_older_or_misplaced_file_is_damage_too(tmp_path):
    Record.create(store := RunStore(tmp_path), {})
    record = Record(store, 1)
    old = (tmp_path / "checkpoint.npz").read_bytes(), (tmp_path / "answered").read_bytes()
    for step in range(4):
        if step == 2:
            files = {path.stat().st_ino for path in tmp_path.glob("*.step")}
            record.save_checkpoint({})
        record.add(Answered([b"ask" * (9 - step)], [b"tell" * (9 - step)]))
    assert {path.stat().st_ino for path in tmp_path.glob("*.step")} == files  # They were used again.
    (tmp_path / "answered").write_bytes(old[1])  # As a power cut may leave it.
    assert (Record(store, 1).next_step, Record(store, 1).get(3)) == (4, Answered([b"ask" * 6], [b"tell" * 6]))
    shutil.copy(tmp_path / "2.step", tmp_path / "3.step")
    with pytest.raises(InputError, match=r"3\.step is damaged"):
        Record(store, 1)
    (tmp_path / "checkpoint.npz").write_bytes(old[0])
    with pytest.raises(InputError, match=r"0\.step is missing"):
        Record(store, 1)


def test_the_cure_for_damage_spends_no_epsilon(tmp_path):
    with Active(tmp_path, guard="label-dp:1") as active:
        partner = Partner(active)
        first = dict(zip(partner.ids(0), np.frombuffer(partner.step(0), "<f4").reshape(-1, 4), strict=True))
    next(tmp_path.glob("state/*/run.json")).unlink()
    with Active(tmp_path, guard="label-dp:1", run_name="again") as active:
        assert reports(first).items() <= reports(Partner(active).finish()).items()
        assert active.result()["privacy"]["epsilon"] == 1


def test_the_passive_party_refuses_its_own_damage(tmp_path):
    model = small_partner()
    with Active(tmp_path / "active", checkpoint_every=2, match="intersect") as active:
        with pytest.raises(Killed):
            active.connect(tmp_path / "out", on_step=kill_at(3), match="intersect")
        seen = set()
        for path in damaged_copies(tmp_path / "out", tmp_path / "copy", but=["party.key"]):
            with pytest.raises(InputError, match=rf"{path.name} is (missing|damaged).*Restore"):
                active.connect(tmp_path / "copy", model=model, match="intersect")
            seen.add(path.name)
        assert seen == {"run.json", "encoder.json", "examples", "checkpoint.npz"}
        with pytest.raises(InputError, match="no state with these rows"):
            active.connect(tmp_path / "elsewhere", model=model, match="intersect")
        assert active.connect(tmp_path / "out", match="intersect")["run"] == active.result()["run"]


def test_nothing_is_sent_that_could_not_be_recorded(tmp_path):
    with Active(tmp_path) as active:
        partner = Partner(active)
        first = partner.step(0)
        with (
            mock.patch.object(os, "fsync", side_effect=OSError(errno.ENOSPC, "No space left on device")),
            pytest.raises(InputError, match="Free some space"),
        ):
            fail_at(active, partner, 1)
    with Active(tmp_path) as active:
        partner = Partner(active)
        assert partner.plan.next_step == 1
        assert partner.step(0) == first


def day(out, data, **options):
    with Active(out, data, **{"guard": "label-dp:1", **options}) as active:
        try:
            received = Partner(active, data["id"], warm_start=options.get("warm_start", False)).finish()
        except InputError:
            active.result()  # It has the cause.
        return reports(received), active.result(), active.notices


@pytest.mark.long
def test_a_moved_window_and_late_conversions_cost_nothing_more(tmp_path):
    first, _, _ = day(tmp_path, rows(2000))
    moved = rows(2000, first=200)
    second, result, _ = day(tmp_path, {**moved, "y": moved["y"] | (moved["id"] % 3 == 0)}, warm_start=True)
    common = first.keys() & second.keys()
    assert len(common) > 1300
    assert all(first[each] == second[each] for each in common)
    assert np.mean([first[each] == rows(2000)["y"][each] for each in first]) == pytest.approx(0.731, abs=0.06)
    assert result["privacy"]["epsilon"] == 1
    assert len(list(tmp_path.rglob("*.key"))) == len(list(tmp_path.glob("state/*/checkpoint.npz"))) == 1
    with pytest.raises(InputError, match="max_epsilon"):
        day(tmp_path, moved, guard="label-dp:0.5")
    assert day(tmp_path, moved, guard="label-dp:0.5", max_epsilon=1.5)[1]["privacy"]["epsilon"] == 1.5


@pytest.mark.long
def test_labels_that_change_in_mid_run_show_nothing(tmp_path):
    def replies(out, later_labels):
        options = {"guard": "label-dp:1", "epochs": 2, "checkpoint_every": 3}
        with Active(out, {**rows(), "y": later_labels}, **options) as active:
            return Partner(active).finish()

    with Active(tmp_path / "a", guard="label-dp:1", epochs=2, checkpoint_every=3) as active:
        partner = Partner(active)
        for step in range(partner.schedule.steps_per_epoch):
            partner.step(step)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    np.testing.assert_equal(replies(tmp_path / "a", rows()["y"]), replies(tmp_path / "b", ~rows()["y"]))


@pytest.mark.long
def test_under_sum_kl_no_row_is_sent_more_often_than_its_passes(tmp_path):
    def stated(first, **options):
        return day(tmp_path, rows(first=first), **{"guard": "sum-kl:0.16", **options})[1]["privacy"]["sum_kl"]

    assert [stated(first, passes=2, warm_start=first > 0) for first in (0, 320, 640)] == [0.08, 0.16, 0.16]
    with pytest.raises(InputError, match="as often as `passes` allowed"):
        stated(639, passes=2)
    assert stated(5000, warm_start=True) == 0.16


@pytest.mark.parametrize("guard", ["none", pytest.param("sum-kl", marks=pytest.mark.long)])
def test_no_epsilon_is_stated_after_a_run_without_a_proof(tmp_path, guard):
    with Active(tmp_path, guard=guard) as active:
        Partner(active).step(0)
    next(tmp_path.glob("state/*/run.json")).unlink()  # Not even if its settings are lost.
    privacy = day(tmp_path, rows())[1]["privacy"]
    assert (privacy["epsilon"], privacy["max_auc"]) == (None, 1)


def test_a_warm_start_begins_at_the_last_weights_and_a_finished_run_stays_finished(tmp_path):
    def train(data, **options):
        halves, shared = (small_head(), small_partner()), {"optimizer": "sgd", **options}
        with Active(tmp_path / "active", data, halves[0], **shared) as active:
            theirs = active.connect(tmp_path / "passive", data, halves[1], **shared)
            assert theirs["run"] == active.result()["run"]
        return [weight for half in halves for weight in half.get_weights()], theirs, active.notices

    with pytest.raises(InputError, match="no finished run"):
        train(rows(), warm_start=True)
    weights, result, _ = train(rows())
    again, same_result, notices = train(rows())
    np.testing.assert_equal(again, weights)
    assert same_result == result
    assert "Nothing was trained" in notices[0]
    later, next_result, _ = train(rows(first=640), warm_start=True)
    assert next_result["run"] != result["run"]
    assert 0 < max(np.abs(new - old).max() for new, old in zip(later, weights, strict=True)) < 0.1
