"""A job that runs every day with nobody watching."""

import collections
import errno
import os
import shutil
import threading
from unittest import mock

import keras
import kubernetes_validate
import numpy as np
import pytest
import yaml
from party_support import WIDTH, Active, Killed, Partner, free_address, rows, together
from support import TESTS

import tf_labelguard as lg
from tf_labelguard._base._errors import InputError
from tf_labelguard.cli import _parser
from tf_labelguard.parties.runs._passive import PassiveRun
from tf_labelguard.parties.wire._caller import Caller
from tf_labelguard.reference import WideAndDeep

pytestmark = pytest.mark.usefixtures("no_exports")


def published(out):
    return [
        (path / "run").read_text()
        for path in sorted(out.glob("model/[0-9]*"), key=lambda path: int(path.name))
    ]


def head_with_price():
    cut, price = keras.Input([WIDTH]), keras.Input([1], name="price")
    return keras.Model([cut, price], keras.layers.Dense(1)(keras.ops.exp(price)) + cut[:, -1:])


def test_a_run_whose_head_diverged_is_published_by_nobody_and_is_no_parent(tmp_path):
    def day(number, price=1.0):
        data, options = {**rows(first=640 * number), "price": np.full(640, price)}, {"warm_start": number > 0}
        with Active(tmp_path / "active", data, head_with_price(), guard="label-dp:1", **options) as active:
            try:
                active.connect(tmp_path / "passive", data, **options)
            except InputError as error:
                assert "The run failed at the active party" in str(error)
            return active.result()["run"]

    first = day(0)
    for _ in range(2):  # The same command says the same, and trains nothing.
        with pytest.raises(InputError, match=r"no side published it.*not finite"):
            day(1, price=1000.0)
    assert [first, day(2)] == published(tmp_path / "active") == published(tmp_path / "passive")


def test_neither_side_publishes_unless_both_can(tmp_path):
    export = lg.serving.export
    for full in ("passive", "active"):

        def fail(model, folder, *arguments, full=full, **options):
            if full in folder.parts:
                raise InputError("Free some space.")
            return export(model, folder, *arguments, **options)

        with mock.patch.object(lg.serving, "export", fail), Active(tmp_path / "active") as active:
            with pytest.raises(
                InputError, match="Free some space" if full == "passive" else "stopped on an error"
            ):
                active.connect(tmp_path / "passive")
            assert published(tmp_path / "active") == published(tmp_path / "passive") == []
    with Active(tmp_path / "active") as active:
        run = active.connect(tmp_path / "passive")["run"]
    assert published(tmp_path / "active") == published(tmp_path / "passive") == [run]


def test_the_active_party_publishes_last_and_repeats_its_last_receipt(tmp_path):
    with Active(tmp_path) as active:
        Partner(active).finish()
    options = {"data": rows(first=640), "warm_start": True}
    with Active(tmp_path, **options) as active:
        (partner := Partner(active, options["data"]["id"], warm_start=True)).steps()
        partner.conclude(published=False)
        assert len(published(tmp_path)) == 1
    for _ in range(2):
        with Active(tmp_path, **options) as active:
            partner.caller = Caller(active.address, None, 120)
            partner.conclude(published=True)
            assert published(tmp_path)[1:] == [active.result()["run"]] == [partner.plan.run]


@pytest.mark.parametrize(
    ("change", "message"),
    [({"site": 99}, "A value in 'site' lies outside"), ({"price": np.nan}, "missing in 'price'")],
)
def test_a_value_that_the_model_cannot_take_is_named_before_connecting(tmp_path, change, message):
    site, hour = (keras.Input([], dtype="int64", name=name) for name in ("site", "hour"))
    price = keras.Input([1], name="price")
    half = keras.Model(
        [site, hour, price], keras.layers.Embedding(9, 4)(site) + keras.layers.Embedding(24, 4)(hour) + price
    )
    data = {
        "id": np.arange(640),
        "site": np.arange(640) % 9,
        "hour": 1 + np.arange(640) % 23,
        "price": np.ones(640),
    }
    for name, value in change.items():
        data[name][6] = value
    with pytest.raises(InputError, match=message):
        lg.parties.connect(
            half, data, ids="id", address=free_address(), plaintext=True, out=tmp_path, timeout=1
        )


@pytest.mark.long
def test_the_first_days_kinds_of_column_stand(tmp_path):
    days = [
        ("a", "1.5"),
        ("7", ""),
    ]  # Text that looks like numbers one day, and numbers that are all missing.
    for day, (code, height) in enumerate(days):
        data, options = rows(first=640 * day), {"warm_start": day > 0}
        (file := tmp_path / f"{day}.csv").write_text(
            "id,code,height\n" + "".join(f"{each},{code},{height}\n" for each in data["id"])
        )
        with Active(tmp_path / "active", data, WideAndDeep(), **options) as active:
            active.connect(tmp_path / "passive", file, WideAndDeep(), **options)
    assert len(published(tmp_path / "passive")) == 2


def test_a_new_day_refuses_an_account_that_was_put_back(tmp_path):
    state, backup = tmp_path / "out/state", tmp_path / "backup"
    with Active(tmp_path / "out", guard="label-dp:1", checkpoint_every=2) as active:
        (partner := Partner(active)).step(0)
        shutil.copytree(state, backup, ignore=shutil.ignore_patterns("0*-*", "mark.json"))
        partner.step(1), partner.step(2)
    shutil.rmtree(state / "labels.key.account")
    shutil.copytree(backup, state, dirs_exist_ok=True)  # The key, its own mark and its account.
    with pytest.raises(InputError, match=r"account .* is older"):
        Active(tmp_path / "out", rows(first=64), guard="label-dp:1").__enter__()


class Scorer(lg.evaluate.TableModel):
    """The cut goes straight into the logit, so its gradient has the sign of the error."""

    cut_width = 1

    def partner(self, columns):
        codes = keras.layers.Embedding(columns.vocabulary_size, 1, "zeros")(columns.ids)
        return keras.ops.sum(codes, axis=1) + keras.layers.Dense(1, kernel_initializer="zeros")(
            columns.numbers
        )

    def head(self, cuts, own, positive_rate):
        raise NotImplementedError


@pytest.mark.long
def test_thirty_days_of_kills_odd_data_and_full_disks(tmp_path):
    rng, countdown, struck = np.random.default_rng(0), {}, collections.Counter()
    replies, reported, parents = {}, {}, {}
    fsync, call, take_step, local = os.fsync, Caller.call, PassiveRun._take_step, threading.local()

    def sync_or_strike(descriptor):
        """A side's fault comes at one of its writes."""
        side = getattr(local, "side", None)
        left, fault = countdown.get(side, (-1, None))
        countdown[side] = left - 1, fault
        if left == 0:
            struck[side, fault] += 1
            raise Killed if fault == "kill" else OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    def note_rows(self, step):
        local.numbers, parents[self._plan.run] = (
            self._batches.of_step(step).numbers.tolist(),
            self._plan.parent,
        )
        take_step(self, step)

    def tap(self, method, request):
        reply = call(self, method, request)
        if method == "Step":
            assert replies.setdefault((request.run, request.step), reply.values) == reply.values
            for number, value in zip(local.numbers, np.frombuffer(reply.values, "<f4"), strict=False):
                assert reported.setdefault(number, value < 0) == (value < 0)
        return reply

    def supervised(side, function):
        """Runs a side again after a kill or a full disk, as a scheduler does. Returns its run, or None."""
        local.side = side
        while True:
            try:
                return function()["run"]
            except Killed:
                pass
            except InputError as error:
                assert "\n" not in str(error)
                if not any(words in str(error) for words in ("Free some space", "stopped on an error")):
                    return None

    def head():
        cut, price = keras.Input([1]), keras.Input([1], name="price")
        return keras.Model(
            [cut, price], cut + keras.layers.Dense(1, kernel_initializer="zeros")(keras.ops.exp(price))
        )

    good, fates = (
        [],
        [
            "clean",
            *rng.choice(["clean", "empty", "new codes", "NaN", "diverges"], 29, p=[0.4, 0.2, 0.2, 0.1, 0.1]),
        ],
    )
    with (
        mock.patch.object(os, "fsync", sync_or_strike),
        mock.patch.object(Caller, "call", tap),
        mock.patch.object(PassiveRun, "_take_step", note_rows),
    ):
        for day, fate in enumerate(fates):
            data = rows(400, first=200 * day)  # Half of the rows come again, some with late conversions.
            ids, is_old = data["id"], np.arange(400) < 200
            price = np.full(400, {"NaN": np.nan, "diverges": 1000.0}.get(fate, 0.0))
            ours = {"id": ids, "y": data["y"] | (is_old & (ids % 7 == 0)), "price": price}
            sites = [f"site-{each % 5 + day * (fate == 'new codes')}" for each in ids]
            theirs = {"id": ids, "site": sites, "x": data["x"] * (np.nan if fate == "empty" else 1)}
            both = {"ids": "id", "address": free_address(), "plaintext": True, "warm_start": day > 0}
            both["timeout"] = {"NaN": 1, "diverges": 10}.get(fate, 120)
            for side, writes in (("active", 30), ("passive", 16)):
                countdown[side] = rng.integers(2 * writes), rng.choice(["kill", "kill", "full"])

            def active(ours=ours, both=both):
                options = {"label": "y", "epochs": 2, "batch_size": 128, "checkpoint_every": 3}
                return lg.parties.serve(head(), ours, out=tmp_path / "active", **options, **both)

            def passive(theirs=theirs, both=both):
                return lg.parties.connect(Scorer(), theirs, out=tmp_path / "passive", **both)

            runs = together(lambda: supervised("active", active), lambda: supervised("passive", passive))
            assert runs[0] == runs[1]
            assert (runs[0] is None) == (fate in ("NaN", "diverges")), (day, fate)
            if runs[0]:
                assert parents[runs[0]] == (good[-1] if good else "")
                good.append(runs[0])
            assert list(dict.fromkeys(published(tmp_path / "active"))) == good
            assert list(dict.fromkeys(published(tmp_path / "passive"))) == good
    print(collections.Counter(fates), struck, len(replies))
    assert len(struck) == 4
    last = max(
        (tmp_path / "active/state").glob("0*/result.json"), key=lambda path: good[-1] in path.read_text()
    )
    assert '"epsilon": 1.0' in last.read_text()


@pytest.mark.parametrize("side", ["active", "passive"])
def test_a_sides_manifest_is_valid_and_runs_a_command_that_parses(side):
    documents = list(yaml.safe_load_all((TESTS.parent / f"examples/kubernetes/{side}.yaml").read_text()))
    for document in documents:
        kubernetes_validate.validate(document, kubernetes_validate.utils.latest_version(), strict=True)
    by_kind = {document["kind"]: document for document in documents}
    pod = by_kind["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    arguments = _parser().parse_args(container["args"])
    mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
    state = volumes[mounts[arguments.out]]["persistentVolumeClaim"]["claimName"]
    assert state == by_kind["PersistentVolumeClaim"]["metadata"]["name"]
    assert all(
        "secret" in volumes[mounts[os.path.dirname(path)]]
        for path in (arguments.cert, arguments.key, arguments.ca)
    )
    assert arguments.peer
    if side == "active":
        ports = {port["name"]: str(port["containerPort"]) for port in container["ports"]}
        assert (arguments.address, arguments.prometheus) == tuple(
            f"0.0.0.0:{ports[name]}" for name in ("grpc", "metrics")
        )
        assert by_kind["Service"]["spec"]["selector"] == pod["metadata"]["labels"]
