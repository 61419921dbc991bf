"""Several partners, each with its own tensors of the cut."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from party_support import (
    WIDTH,
    Active,
    Killed,
    Partner,
    command,
    cut_of,
    free_address,
    kill_at,
    numbers_of,
    reports,
    rows,
    together,
)
from sklearn.metrics import roc_auc_score

import tf_labelguard as lg
from tf_labelguard._base._errors import InputError
from tf_labelguard.cli import main
from tf_labelguard.parties.matching._intersection import Intersection
from tf_labelguard.parties.runs._passive import PassiveRun
from tf_labelguard.split import PassiveParty

pytestmark = pytest.mark.usefixtures("no_exports")
LOGITS = keras.losses.BinaryCrossentropy(from_logits=True)


def weighing_head():
    """The last columns of `a` and `b` enter the logit once and twice, and nothing else does."""
    a, b = keras.Input([WIDTH], name="a"), keras.Input([WIDTH], name="b")
    return keras.Model(
        [a, b], keras.layers.Dense(1, kernel_initializer="zeros")(0 * a) + a[:, -1:] + 2 * b[:, -1:]
    )


def test_each_partner_gets_its_own_gradient_from_the_same_reports(tmp_path):
    ids = {"b": np.arange(100, 640), "a": np.arange(600)}
    options = {
        "model": weighing_head(),
        "partners": 2,
        "guard": "label-dp:1",
        "match": "intersect",
        "epochs": 2,
    }
    with Active(tmp_path, **options) as active:
        partners = [
            Partner(active, own, partner=name, cut=cut_of(name), match="intersect", joins=False)
            for name, own in ids.items()
        ]
        together(*(partner.join for partner in partners))
        with pytest.raises(InputError, match="has all its `partners`"):
            Partner(active, partner="third", cut=cut_of("a"), match="intersect")
        of_b, of_a = together(*(partner.finish for partner in partners))
        result = active.result()
    assert [list(partner.plan.outputs) for partner in partners] == [
        ["partner_embedding_1"],
        ["partner_embedding_0"],
    ]
    assert (result["rows_matched"], result["privacy"]["epsilon"]) == (500, 1)
    assert set(of_a) == set(of_b) <= set(range(100, 600))
    assert reports(of_a) == reports(of_b)
    assert all(of_b[each][-1] == pytest.approx(2 * of_a[each][-1]) for each in of_a)
    assert any("even if they collude" in text for text in result["privacy"]["assumptions"])


@pytest.mark.parametrize("peer", [["second.example", "passive.example"], {"passive": ["b"], "second": ["a"]}])
def test_a_named_peer_may_send_only_its_own_tensors(tmp_path, tls, peer):
    options = {"model": weighing_head(), "partners": 2, "tls": tls("active"), "peer": peer}
    with Active(tmp_path, **options) as active, pytest.raises(InputError, match="cuts differ: b"):
        Partner(active, tls=tls("passive"), cut=cut_of("a"))
    with Active(tmp_path, **{**options, "model": weighing_head()}) as active:
        b, a = together(*(lambda side=side: Partner(active, tls=tls(side)) for side in ("passive", "second")))
        of_b, of_a = together(lambda: b.step(0), lambda: a.step(0))
        b._greeting["partner"] = "second.example"  # Under TLS only the certificate counts.
        assert b.step(0, embedding=None) == of_b != of_a


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peer": "passive"}, "one `peer` for each"),
        ({"peer": {"passive": ["a"], "second": ["a", "b"]}}, "must belong to one `peer`"),
        ({"match": "partner", "peer": ["passive", "second"]}, "is for one partner"),
    ],
)
def test_seats_that_cannot_be_filled_are_refused(tmp_path, tls, options, message):
    with pytest.raises(InputError, match=message):
        Active(tmp_path, model=weighing_head(), partners=2, tls=tls("active"), **options).__enter__()


def test_a_partner_that_could_sit_anywhere_must_name_its_tensor(tmp_path):
    with (
        Active(tmp_path, model=weighing_head(), partners=2) as active,
        pytest.raises(InputError, match="Name this partner's"),
    ):
        Partner(active)


def three_towers():
    keras.utils.set_random_seed(0)
    inputs = {name: keras.Input([], dtype="int64", name=name) for name in ("site", "ad", "hour")}
    towers = [keras.layers.Embedding(9, 1, "zeros", name=f"of_{name}")(x) for name, x in inputs.items()]
    return keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="ones")(keras.layers.Add()(towers)))


@pytest.mark.long
@pytest.mark.parametrize("guard", ["label-dp:1", "pooled:0.758"])
def test_three_partners_learn_as_the_joined_model_does_and_cannot_pool_more(tmp_path, guard):
    """In a quarter of the rows every feature is 8 and predicts nothing, so there only a leak can."""
    rng, count = np.random.default_rng(0), 60_000
    is_canary = rng.random(count) < 0.25
    x = {name: np.where(is_canary, 8, rng.integers(8, size=count)) for name in ("site", "ad", "hour")}
    chance = np.where(is_canary, 0.3, 1 / (1 + np.exp(5.5 - 0.4 * sum(x.values()))))
    y, ids = rng.random(count) < chance, np.arange(count)
    groups, is_pooled = list(x), guard.startswith("pooled")
    cut, heard = [f"of_{name}" for name in x], {name: np.zeros(count) for name in x}
    take_step, apply = PassiveRun._take_step, PassiveParty.apply
    position = dict(zip(numbers_of(ids).tolist(), ids, strict=True))

    def note_rows(self, step):
        self._party.rows = [position[number] for number in self._batches.of_step(step).numbers.tolist()]
        take_step(self, step)

    def tap(self, gradient):
        heard[self.model.inputs[0].name][self.rows] -= gradient[:, 0] * len(gradient)
        apply(self, gradient)

    def connect(name):
        half = lg.protect(three_towers(), cut=f"of_{name}", guard="frozen").partner
        options = {"optimizer": keras.optimizers.Adam(0.02), "groups": [name] * is_pooled}
        return lambda: active.connect(tmp_path / name, {"id": ids, name: x[name]}, half, **options)

    head = lg.protect(three_towers(), cut=cut, guard="frozen").head
    options = {
        "partners": 3,
        "guard": guard,
        "epochs": 4,
        "batch_size": 1024,
        "optimizer": keras.optimizers.Adam(0.02),
    }
    with (
        mock.patch.object(PassiveRun, "_take_step", note_rows),
        mock.patch.object(PassiveParty, "apply", tap),
        Active(tmp_path / "active", {"id": ids, "y": y}, head, **options) as active,
    ):
        together(*map(connect, x))
        result = active.result()

    trained = heard["site"] != 0
    keyed = {"ids": "id", "key_file": tmp_path / "joined.key", **({"groups": groups} if is_pooled else {})}
    joined = lg.protect(three_towers(), cut=cut, guard=guard, **keyed)
    joined.compile(keras.optimizers.Adam(0.02), LOGITS)
    features = {name: values[trained] for name, values in {**x, "id": ids}.items()}
    joined.fit(features, y[trained], batch_size=1024, epochs=4, verbose=0)
    scores = joined.predict(
        {name: values[~trained] for name, values in x.items()}, batch_size=count, verbose=0
    )
    split_auc, joined_auc = result["runs"][0]["test_auc"], roc_auc_score(y[~trained], scores)
    leak = roc_auc_score(y[trained & is_canary], sum(heard.values())[trained & is_canary])
    print(f"{guard}: split {split_auc:.4f}, joined {joined_auc:.4f}, leak {leak:.3f}")
    assert split_auc == pytest.approx(joined_auc, abs=0.01)
    assert split_auc > 0.7
    assert result["privacy"]["max_auc"] == pytest.approx(0.731, abs=0.001)
    assert (0.47 if is_pooled else 0.69) < leak < 0.731 + 0.03  # Over five standard errors.


@pytest.mark.long
def test_a_partner_resumes_while_the_other_waits(tmp_path):
    def connect(name, **options):
        x = keras.Input([1], name="x")
        return active.connect(
            tmp_path / name, model=keras.Model(x, {name: keras.layers.Dense(WIDTH)(x)}), **options
        )

    def killed_once():
        with pytest.raises(Killed):
            connect("a", on_step=kill_at(3))
        return connect("a")

    with Active(tmp_path / "active", model=weighing_head(), partners=2, checkpoint_every=2) as active:
        a, b = together(killed_once, lambda: connect("b"))
        assert a["run"] == b["run"] == active.result()["run"]


@pytest.mark.long
def test_the_commands_seat_partners_of_the_reference_model_alike_every_day(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    seats = []
    for day, order in enumerate((["left", "right"], ["right", "left"])):
        data, address, more = rows(first=640 * day), free_address(), ["--warm-start"] * day
        for side, column in (("active", "y"), ("left", "x"), ("right", "x")):
            lines = (f"{each},{value * 1}\n" for each, value in zip(data["id"], data[column], strict=True))
            Path(f"{side}.csv").write_text(f"id,{column}\n" + "".join(lines))
        commands = [command("active", address, "--label=y", "--partners=2", "--epochs=1", *more)]
        commands += [
            command("passive", address, f"--out={side}", *more, file=f"{side}.csv") for side in order
        ]
        assert together(*(lambda words=words: main(words) for words in commands)) == [0, 0, 0]
        seats.append(json.loads(max(Path("active/state").glob("0*/run.json")).read_text())["seats"])
    assert seats[0] == seats[1]
    assert len(seats[0]) == 2


def test_a_partner_that_waits_is_intersected_once(tmp_path):
    """Its greeting is tried again after each of the other partner's chunks."""
    common = mock.create_autospec(Intersection.common, side_effect=Intersection.common)
    with Active(tmp_path, model=weighing_head(), partners=2, match="intersect") as active:
        a, b = (
            Partner(active, partner=name, cut=cut_of(name), match="intersect", joins=False) for name in "ab"
        )
        a.plan = a.hello()
        a.match()
        with mock.patch.object(Intersection, "common", common), ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(a.hello, matched_run=a.plan.run, ids_digest=a.examples.digest)
            while not (common.called or waiting.done()):
                time.sleep(0.01)
            b.join()
            assert waiting.result().run == b.plan.run
    assert common.call_count == 3  # Once for each partner at the active party, and once at b.
