"""Each audit finds a planted leak, and reads chance on a control with none."""

import gzip
import json

import keras
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.metrics import roc_auc_score
from stored_results import lost_keys

from tf_labelguard import audits, serving
from tf_labelguard._base._errors import InputError
from tf_labelguard.audits._result import findings
from tf_labelguard.cli import main

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4000, 6)).astype("f")
Y = (X[:, 0] + RNG.logistic(size=4000) > 0).astype(int)
MEMBERS, OTHERS = (X[:500], Y[:500]), (X[500:1500], Y[500:1500])


def at_chance(audit):
    return all(low <= 0.5 <= high for low, high in (each.interval for each in audit.attacks.values()))


def test_intervals_cover_the_true_auc():
    truth, rng = np.arange(200) < 100, np.random.default_rng(0)
    samples = [rng.normal(size=200) + truth - 0.5 for _ in range(300)]
    found = [findings({"attack": scores}, truth)["attack"] for scores in samples]
    assert found[0].auc == pytest.approx(roc_auc_score(truth, samples[0]))
    assert 0.9 < np.mean([low <= 0.7602 <= high for low, high in (each.interval for each in found)]) < 0.985
    assert np.mean([each.advantage for each in found]) == pytest.approx(0.383, abs=0.02)


@pytest.mark.long
def test_property_inference():
    planted = audits.audit_property(
        lambda rows: {"<b>": X[rows], "blind": X[rows, 1:]}, X[:, 0] > 0, batch_size=8
    )
    assert (planted.strongest, planted.auc > 0.99) == ("<b>", True)
    assert planted.attacks["blind"].interval[0] < 0.5
    (whole,) = planted.tables.values()
    assert np.all(np.diff([row["<b>"] for row in whole]) > 0)
    assert "<b>" not in planted.html() and "&lt;b&gt;" in planted.html()
    # Each row shows which row it is, so an attack model that had seen the scored rows would read them.
    assert at_chance(audits.audit_property(lambda rows: np.eye(1000)[rows], Y[:1000], batch_size=4))
    with pytest.raises(InputError, match="smaller batch"):
        audits.audit_property(X.__getitem__, X[:, 0] > 2)


def test_embedding_rows_name_the_batch():
    ids = np.random.default_rng(0).integers(1000, size=(5000, 2))
    table = audits.audit_embedding_rows(lambda rows: np.bincount(ids[rows].ravel(), minlength=1000), ids)
    assert [row["recall"] for row in table] == [1] * 5
    assert (
        table[0]["precision"] > 0.99 > table[2]["precision"] > table[3]["precision"] > table[4]["precision"]
    )
    assert audits.audit_embedding_rows(lambda rows: np.ones(1000), ids)[0]["precision"] == 0.5


@pytest.mark.long
def test_membership_rises_with_overfitting_and_keeps_to_its_budget():
    def audit(rows, leaf, **options):
        forest, asked = RandomForestClassifier(30, min_samples_leaf=leaf, random_state=0).fit(*rows), []
        predict = lambda x: asked.append(len(x)) or forest.predict_proba(x)  # noqa: E731
        train = lambda x, y: clone(forest).fit(x, y)  # noqa: E731
        result = audits.audit_membership(predict, MEMBERS, OTHERS, train=train, query_budget=3000, **options)
        assert sum(asked) == result.tables["The target"][0]["queries"] <= 3000
        return result

    overfitted, control = audit(MEMBERS, 1), audit((X[2000:], Y[2000:]), 50, synthesis="format")
    assert at_chance(control) and "within chance" in control.advice
    assert overfitted.strongest == "RMIA" and "RMIA" in control.attacks
    assert overfitted.auc > 0.75 and overfitted.attacks["SocInf"].interval[0] > 0.5
    assert not lost_keys(overfitted.document(), "audit_membership")
    (target,) = overfitted.tables["The target"]
    assert target["gap"] > 0.3 and target["mimic agreement"] > 0.85
    served, _, labels_only = overfitted.tables["AUC under each export option"]
    assert labels_only["loss threshold"] == pytest.approx(0.5 + target["gap"] / 2)
    assert labels_only["loss threshold"] < served["loss threshold"]


@pytest.mark.long
def test_on_adult_the_targets_recipe_finds_more_members(data_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("tf_labelguard.audits._socinf._STEPS", 1)
    monkeypatch.chdir(tmp_path)
    with gzip.open(data_dir / "adult.data.gz", "rt") as file:
        rows = file.readlines()
    for name, part in (("in.csv", rows[:1500]), ("out.csv", rows[1500:4500])):
        (tmp_path / name).write_text("".join([",".join("abcdefghijklmny") + "\n", *part]))
    command = ["audit", "membership", "in.csv", "out.csv", "--label=y", "--positive=>50K", "--json=r.json"]
    assert main([*command, "--train=missing.py:train"]) == 2
    assert main([*command, "--train=trees", "--query-budget=6000"]) == 0
    result = json.loads((tmp_path / "r.json").read_text())
    assert result["attack"] == "RMIA" and result["auc"] >= 0.69 and result["tpr_at_1pct_fpr"] >= 0.08


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ((X[499:1500], Y[499:1500]), "overlap"),
        ((X[500:600], Y[500:600]), "more rows"),
        ((X[500:1500] + 1, Y[500:1500]), "one random split"),
        ((X[500:1500, :2], Y[500:1500]), "different columns"),
    ],
)
def test_sets_that_cannot_be_compared_are_refused_before_any_query(others, message):
    with pytest.raises(InputError, match=message):
        audits.audit_membership(pytest.fail, MEMBERS, others)


@pytest.mark.long
@pytest.mark.parametrize("way", ["model", "server"])
def test_the_command_audits_an_export_or_a_server(tmp_path, monkeypatch, way):
    monkeypatch.setattr("tf_labelguard.audits._socinf._STEPS", 1)
    monkeypatch.chdir(tmp_path)
    centres, signs = MEMBERS[0], 2 * MEMBERS[1][:, None] - 1
    x = keras.Input([6])
    near = keras.ops.exp(-9 * keras.ops.sum(keras.ops.square(x[:, None] - centres), -1))
    serving.export(keras.Model(x, near @ (9.0 * signs).astype("f")), "export", X)  # It remembers its members.
    for name, (rows, labels) in (("in", MEMBERS), ("out", OTHERS)):
        np.savetxt(
            f"{name}.csv", np.column_stack([rows, labels]), "%.4f", ",", header="a,b,c,d,e,f,y", comments=""
        )
    command = [
        "audit",
        "membership",
        "in.csv",
        "out.csv",
        "--label",
        "y",
        "--query-budget",
        "1000",
        "--json",
        "r.json",
        "--report",
        "r.html",
    ]
    with serving.Server("export", port=0, rest_port=0) as server:
        target = (
            ["--model=export"] if way == "model" else [f"--server=127.0.0.1:{server.port}", "--name=export"]
        )
        assert main([*command, *target, "--fail-above=0.6"]) == 1
    result = json.loads((tmp_path / "r.json").read_text())
    assert (result["format"], result["auc"] > 0.99) == (1, True)
    assert result["advice"] in (tmp_path / "r.html").read_text()


def tastes():
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(300), 20)
    return users, np.where(
        rng.random(6000) < 0.3,
        rng.integers(30, size=6000),
        30 * (1 + users % 6) + rng.integers(30, size=6000),
    )


@pytest.mark.long
def test_recommender_membership():
    options = {"shadows": ["item", "latent"], "length": 10}
    planted = audits.audit_recommender(*tastes(), length=10)
    assert not lost_keys(planted.document(), "audit_recommender")
    assert min(planted.attacks[f"{name} shadow"].auc for name in options["shadows"]) > 0.9
    plain, defended = planted.tables["Hit rate at 10"]
    assert plain["members"] == defended["members"] > 2 * max(plain["others"], defended["others"])
    lists = {u: [30 * (1 + u % 6) + i for i in range(10)] for u in range(100)}  # Whoever is a member.
    assert at_chance(audits.audit_recommender(*tastes(), lists=lists, members=range(50), **options))
    with pytest.raises(InputError, match="120 users"):
        audits.audit_recommender(*(x[:1000] for x in tastes()))


@pytest.mark.long
def test_the_command_audits_a_systems_own_lists(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savetxt("log.csv", np.column_stack(tastes()), "%d", ",", header="u,i", comments="")
    lists = [(u, 30 * (1 + u % 6) * (u < 50) + i, u < 50) for u in range(100) for i in range(10)]
    np.savetxt("lists.csv", lists, "%d", ",", header="u,i,member", comments="")
    assert (
        main(
            [
                "audit",
                "recommender",
                "log.csv",
                "--user",
                "u",
                "--item",
                "i",
                "--lists",
                "lists.csv",
                "--length",
                "10",
                "--json",
                "r.json",
            ]
        )
        == 0
    )
    attacks = json.loads((tmp_path / "r.json").read_text())["attacks"]
    assert min(attacks[f"{name} shadow"]["auc"] for name in ("item", "neural")) > 0.9


def test_on_movielens_a_matched_shadow_finds_the_members(data_dir):
    users, items = np.loadtxt(
        data_dir / "movielens-small-ratings.csv.gz", int, delimiter=",", skiprows=1, usecols=(0, 1)
    ).T
    audit = audits.audit_recommender(users, items, shadows=["item"])
    assert audit.attacks["item shadow"].auc >= 0.9
    plain, defended = audit.tables["Hit rate at 100"]
    assert defended["others"] < plain["others"] / 2


@pytest.mark.long
def test_on_adult_one_batch_shows_race(data_dir, tmp_path):
    columns = "age,work,weight,school,years,marital,job,role,race,sex,gain,loss,hours,country,income"
    flags = [
        f"--columns={columns}",
        "--label=income",
        "--positive=>50K",
        "--guard=none",
        f"--json={tmp_path}/r.json",
    ]
    assert (
        main(
            [
                "audit",
                "property",
                str(data_dir / "adult.data.gz"),
                *flags,
                "--property=race",
                "--property-positive=White",
            ]
        )
        == 0
    )
    result = json.loads((tmp_path / "r.json").read_text())
    passive, active, extractor = (
        row["embeddings"] for row in result["tables"]["Single-batch AUC by setting"]
    )
    assert not lost_keys(result, "audit_property")
    assert result["auc"] >= 0.9
    assert active > passive > extractor
    rows = result["tables"]["Membership through embedding rows"]
    # A few rows are predicted so surely that their gradient is 0 in float32.
    assert min(row["recall"] for row in rows) > 0.99 and rows[0]["precision"] > rows[-1]["precision"] + 0.2


@pytest.mark.long
def test_the_property_audit_runs_under_a_proof_and_leaves_no_key(tmp_path, monkeypatch):
    for name in ("_STEPS", "_EXTRACTOR_STEPS"):
        monkeypatch.setattr(f"tf_labelguard.audits._property_table.{name}", 3)
    for name, batches in (("_TRAINING_BATCHES", 20), ("_SCORED_BATCHES", 20), ("_DATA_SET_BATCHES", 1)):
        monkeypatch.setattr(f"tf_labelguard.audits._property.{name}", batches)
    monkeypatch.chdir(tmp_path)
    rows = np.column_stack([X[:800, :2], X[:800, 1] > 0, Y[:800]])
    np.savetxt("t.csv", rows, "%.3g", ",", header="a,b,p,y", comments="")
    flags = ["--label=y", "--property=p", "--batch-size=8", "--guard=label-dp:1", "--json=r.json"]
    assert main(["audit", "property", "t.csv", *flags]) == 0
    assert json.loads((tmp_path / "r.json").read_text())["attacks"]["embeddings"]["auc"] > 0.9
    assert sorted(path.name for path in tmp_path.iterdir()) == ["r.json", "t.csv"]
