"""Models, accounts and party states that release d173890 stored."""

import json
import shutil
import tarfile
from pathlib import Path

import keras
import numpy as np
import pytest
from reports import LOGITS, reading_party, reports, soft_labels
from support import TESTS, long

import tf_labelguard as lg
from tf_labelguard._base._ids import HashedIds, id_numbers

QUIET = {"batch_size": 400, "verbose": 0}


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tarfile.open(TESTS / "stored" / "models_and_accounts_format_1.tar.xz") as archive:
        archive.extractall(filter="data")
    return dict(np.load("expected.npz"))


def features(stored, *names):
    return {name: stored[name] for name in names or ("ad", "site", "price", "id")}


@pytest.mark.parametrize(
    "name",
    [
        "label-dp",
        "pooled",
        "sum-kl",
        *long("none", "frozen", "max-norm", "max-norm-positives", "isotropic", "sum-kl-paper"),
    ],
)
def test_a_model_predicts_as_it_did_and_trains_on(name, stored):
    model = keras.saving.load_model(f"{name}.keras")
    np.testing.assert_allclose(
        model.predict(features(stored), **QUIET), stored[f"{name}/predictions"], atol=1e-6
    )
    if has_proof := f"{name}/shareable" in stored:
        shared = model.shareable().predict(features(stored, "ad", "site"), **QUIET)
        np.testing.assert_allclose(shared, stored[f"{name}/shareable"], atol=1e-6)
    model.fit(features(stored), 1 - stored["y"], **QUIET)
    assert model.optimizer.iterations == 5
    assert model.privacy_statement().epsilon == (
        pytest.approx(stored[f"{name}/epsilon"]) if has_proof else None
    )
    if name == "label-dp":
        assert (
            reports(reading_party("label-dp.key"), 1 - stored["y"], stored["id"])
            == stored["label-dp/reports"]
        ).all()
        assert set(json.loads(Path("statement.json").read_text())) <= set(model.privacy_statement().to_dict())


def test_numbered_columns_get_their_names_and_no_row_is_counted_again(stored):
    party = reading_party("pooled.key", "pooled")
    numbered = soft_labels(party, 1 - stored["y"], stored["id"], np.stack([stored["site"], stored["ad"]], 1))
    named = soft_labels(
        reading_party("pooled.key", "pooled"), 1 - stored["y"], stored["id"], features(stored, "site", "ad")
    )
    np.testing.assert_allclose(named, numbered, atol=0.01)
    assert np.corrcoef(named, stored["pooled/soft"])[0, 1] > 0.98  # The same counts, under a better fit.
    assert party.guard.spent_epsilon == pytest.approx(stored["pooled/epsilon"])
    assert not [*Path("pooled.key.account").rglob("examples")]


def test_other_groups_do_not_pass_for_the_numbered_ones(stored):
    groups = {"site": stored["site"][::-1], "ad": stored["ad"][::-1]}
    with pytest.raises(ValueError, match="max_epsilon"):
        soft_labels(reading_party("pooled.key", "pooled"), stored["y"], stored["id"], groups)


def test_every_report_of_an_account_stands_on_every_route(stored):
    party, changed, ids = reading_party("mixed.key"), 1 - stored["y"], stored["id"]
    assert party.guard.spent_epsilon == pytest.approx(stored["mixed/epsilon"])
    served = np.arange(5000, 5400)
    for name, these, looks in (
        ("numbers", ids, None),
        ("numbers", HashedIds(id_numbers(ids)), None),
        ("second_look", ids, np.ones(400, int)),
        ("texts", [f"order-{number}" for number in range(400)], None),
        ("served", HashedIds(id_numbers(served[:200])), None),
        ("served", served, None),
    ):
        count = len(getattr(these, "numbers", these))
        assert (reports(party, changed[:count], these, looks=looks) == stored[f"mixed/{name}"][:count]).all()
    reports(party, changed, ids + 10**6)
    assert party.privacy_statement().examples_by_look == (1600, 400)
    for day in range(3):  # The last is new.
        soft = lg.pool_labels(
            features(stored, "ad", "site"),
            changed if day < 2 else stored["y"],
            sum_kl=0.758,
            ids=ids + 400 * day,
            key_file="mixed.key",
            max_epsilon=6.2,
        )
        assert np.corrcoef(soft, stored[f"mixed/soft_{min(day, 1)}"])[0, 1] > 0.95
    assert party.guard.spent_epsilon == pytest.approx(stored["mixed/epsilon"])


def test_hashes_alone_cannot_find_reports_that_were_made_in_process(stored):
    with pytest.raises(ValueError, match="reported twice"):
        reports(reading_party("label-dp.key"), stored["y"], HashedIds(id_numbers(stored["id"])))


@pytest.mark.parametrize("name", ["label-dp", "wrapped", "pooled"])
def test_a_partys_state_resumes(name, stored):
    head = keras.Sequential([keras.Input([1]), keras.layers.Dense(3, "tanh"), keras.layers.Dense(1)])
    names = {"ids": stored["id"]}
    if name == "wrapped":
        party = lg.ActiveParty(lg.LabelDP(head, epsilon=1, key_file="label-dp.key"))
    else:
        party = lg.ActiveParty(head, guard=name, key_file=f"{name}.key")
    if name == "pooled":
        names["groups"] = np.stack([stored["site"], stored["ad"]], 1)
    party.restore(dict(np.load(f"{name}-party.npz")))
    party.prepare(lambda: [(stored["y"], names)])
    for expected in stored[f"{name}/next"]:
        gradient = party.train_step(stored["price"], stored["y"], **names)
        np.testing.assert_allclose(
            gradient, expected, atol=(0.2 if name == "pooled" else 1e-4) * np.abs(expected).max()
        )


@pytest.mark.parametrize(
    "name, lost", [("label-dp", ""), ("pooled", ""), ("pooled", "pooled"), ("label-dp", "*.reports")]
)
def test_a_model_whose_account_is_lost_is_refused(name, lost, stored):
    (path,) = Path().glob(f"{name}.key.account/{lost}")
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(ValueError, match="start_account"):
        keras.saving.load_model(f"{name}.keras").fit(features(stored), stored["y"], **QUIET)


def test_a_bare_layer_becomes_a_protected_model(stored):
    old, rows = keras.saving.load_model("bare.keras"), features(stored, "ad", "price", "id")
    model = lg.migrations.to_protected(old, shadow_inputs="price")
    for each in (old, model):
        np.testing.assert_allclose(each.predict(rows, **QUIET), stored["bare/predictions"], atol=1e-6)
    np.testing.assert_array_equal(model.guard.shadow.weights[0], old.get_layer("guard").shadow.weights[0])
    model.compile("adam", LOGITS)
    assert model.fit(rows, stored["y"], **QUIET).history["epsilon"] == [1]


def test_a_model_with_no_key_keeps_what_it_spent(stored):
    old = keras.saving.load_model("label-dp-no-key.keras")
    assert old.privacy_statement().epsilon == 2
    with pytest.raises(ValueError, match="key_file"):
        old.fit(features(stored), stored["y"], **QUIET)
    model = lg.migrations.to_protected(old, ids="id", key_file="new.key", max_epsilon=3)
    np.testing.assert_array_equal(model.guard.shadow.weights[0], old.guard.shadow.weights[0])
    model.compile("adam", LOGITS)
    assert model.fit(features(stored), stored["y"], epochs=2, **QUIET).history["epsilon"] == [3, 3]
