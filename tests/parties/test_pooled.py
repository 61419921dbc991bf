"""Pooled labels over the network."""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from party_support import Active, Killed, Partner, kill_at, numbers_of, rows, run_both

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties.matching import _groups
from tf_labelguard.parties.rows._ids import is_test
from tf_labelguard.parties.wire._caller import Caller

pytestmark = pytest.mark.usefixtures("no_exports")


def with_sites(data):
    return {**data, "site": np.array([f"site-{each % 4}" for each in data["id"]]), "secret": data["id"]}


@pytest.mark.long
def test_the_partner_sends_keyed_tokens_of_training_rows_and_pays_once(tmp_path):
    offers, call = [], Caller.call

    def tap(self, method, request):
        offers.extend([request.offer] if method == "Group" else [])
        return call(self, method, request)

    def day(data, on_step=None, **options):
        with Active(tmp_path / "active", data, guard="pooled:0.758", **options) as active:
            active.connect(tmp_path / "passive", with_sites(data), groups="site", on_step=on_step, **options)
            return active.result()["privacy"]

    with mock.patch.object(Caller, "call", tap), mock.patch.object(_groups, "CHUNK_IDS", 100):
        with pytest.raises(Killed):
            day(rows(), kill_at(2))
        assert day(rows())["sum_kl"] == pytest.approx(0.758)
    order = np.argsort(numbers := numbers_of(rows()["id"]))
    tokens, held_out = np.frombuffer(b"".join(offers), "<i8"), is_test(numbers[order])
    assert (len(offers), len(tokens), tokens[held_out].any()) == (7, 640, False)
    assert len(set(zip(tokens[~held_out], order[~held_out] % 4, strict=True))) == len(set(tokens)) - 1 == 4

    moved = rows(first=64)
    assert day({**moved, "y": ~moved["y"]}, warm_start=True)["sum_kl"] == pytest.approx(0.758)
    (tmp_path / "passive/state/groups.key").unlink()
    with pytest.raises(InputError, match=r"groups\.key is missing"):
        day(rows(first=128))


def test_tokens_come_first_and_cannot_change(tmp_path):
    def send(tokens, index=0):
        partner.chunk("Group", index=index, offer=np.array(tokens, "<i8").tobytes())

    with Active(tmp_path, guard="pooled") as active:
        partner = Partner(active, groups=["site"])
        with pytest.raises(InputError, match="tokens first"):
            partner.step(0)
        with pytest.raises(InputError, match="one token for each"):
            send([1] * 641)
        send([1] * 640)
        stored = (file := next(tmp_path.glob("state/*/groups"))).read_bytes()
        send(range(640))
        assert file.read_bytes() == stored
        assert partner.step(0)
    file.unlink()
    with pytest.raises(InputError, match="groups is missing"):
        Active(tmp_path, guard="pooled").__enter__()


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({"guard": "pooled"}, [], "on the passive side"),
        ({"guard": "pooled", "groups": ["secret"]}, ["site"], "expects the `groups` 'secret'"),
        ({"guard": "label-dp"}, ["site"], "Only the passive party"),
    ],
)
def test_only_the_partner_chooses_its_groups(tmp_path, ours, theirs, message):
    with Active(tmp_path, **ours) as active, pytest.raises(InputError, match=message):
        Partner(active, groups=theirs)


@pytest.mark.long
def test_the_commands_learn_from_pooled_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    site = rng.integers(4, size=2000)
    bought = rng.random(len(site)) < np.where(site == 0, 0.8, 0.05)
    Path("passive.csv").write_text("id,site\n" + "".join(f"{i},s{x}\n" for i, x in enumerate(site)))
    Path("active.csv").write_text("id,y\n" + "".join(f"{i},{int(y)}\n" for i, y in enumerate(bought)))
    options = ["--label=y", "--guard=pooled:0.758", "--groups=site", "--epochs=4", "--batch-size=128"]
    assert run_both(options, ["--groups=site"]) == (0, 0)
    (run,) = json.loads(Path("active.json").read_text())["runs"]
    assert run["shareable_auc"] > 0.8
    assert run["privacy"]["max_auc"] == pytest.approx(0.731, abs=0.001)
