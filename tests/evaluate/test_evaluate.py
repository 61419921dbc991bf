import json

import numpy as np
import pytest
from stored_results import lost_keys
from support import run_python

from tf_labelguard._base._errors import InputError
from tf_labelguard.attacks import GRADIENT_ATTACKS
from tf_labelguard.cli import main
from tf_labelguard.evaluate import Task
from tf_labelguard.evaluate._blueprint import table_blueprint
from tf_labelguard.evaluate._plan import Settings
from tf_labelguard.evaluate._results import Scores, Utility
from tf_labelguard.evaluate._training import Experiment
from tf_labelguard.evaluate._watch import AttackThread, Watch
from tf_labelguard.guards import parse as parse_guard
from tf_labelguard.reference import WideAndDeep
from tf_labelguard.tabular import read_table


def evaluate(tmp_path, *arguments, guards=()):
    out = tmp_path / "out.json"
    flags = [f"--guard={guard}" for guard in guards]
    assert main(["evaluate", *map(str, arguments), *flags, "--json", str(out)]) == 0
    document = json.loads(out.read_text())
    return document, {run["guard"]: run for run in document["runs"]}


@pytest.fixture
def log(tmp_path):
    """The label follows `theirs`; `mine` is noise."""
    rng = np.random.default_rng(0)
    theirs, mine = rng.integers(20, size=6000), rng.normal(size=6000)
    clicks = rng.random(6000) < np.where(theirs < 3, 0.6, 0.05)
    rows = [
        f"{5999 - i},c{t},{m:.3f},{int(c)}"
        for i, (t, m, c) in enumerate(zip(theirs, mine, clicks, strict=True))
    ]
    (tmp_path / "log.csv").write_text("\n".join(["when,theirs,mine,click", *rows]))
    return tmp_path / "log.csv"


@pytest.mark.long
def test_with_no_file_it_says_that_the_data_is_synthetic(tmp_path, capsys):
    document, runs = evaluate(tmp_path, "--epochs", 1, guards=["none"])
    assert (document["format"], document["synthetic"]) == (1, True)
    assert {*GRADIENT_ATTACKS, "embedding"} <= runs["none"]["leak_auc"].keys()
    assert "synthetic" in capsys.readouterr().out


@pytest.mark.long
def test_the_result_keeps_every_released_key(log, tmp_path):
    options = [
        "--label=click",
        "--partner=theirs",
        "--epochs=2",
        "--batch-size=256",
        "--max-leak=0.9",
        "--canaries=0.2",
    ]
    document, _ = evaluate(tmp_path, log, *options, guards=["none", "frozen", "label-dp:1"])
    lost = lost_keys(document, "evaluate")
    assert all("/norm_histograms" in key for key in lost)  # The changelog names this one.
    del document["settings"]["epochs"]
    assert set(lost_keys(document, "evaluate")) - set(lost) == {"/settings/epochs"}


@pytest.mark.long
def test_both_parties_features_and_a_time_split(log, tmp_path):
    options = [
        "--label",
        "click",
        "--partner",
        "theirs",
        "--time",
        "when",
        "--epochs",
        3,
        "--batch-size",
        256,
    ]
    document, runs = evaluate(tmp_path, log, *options, guards=["none", "max-norm"])
    assert (document["partner_columns"], document["own_columns"]) == (["theirs"], ["when", "mine"])
    assert runs["none"]["test_auc"] > 0.75
    assert runs["none"]["leak_auc"]["spectral"] > 0.95 > runs["max-norm"]["leak_auc"]["spectral"]
    again = evaluate(tmp_path, log, *options, guards=["max-norm"])[1]["max-norm"]
    assert again["test_auc"] == pytest.approx(runs["max-norm"]["test_auc"], abs=1e-3)


def test_rows_are_split_by_time(log):
    split = Task.of(read_table(log), "click", time="when").split(seed=0)
    assert split.test.max() < split.validation.min() <= split.validation.max() < split.train.min()


@pytest.mark.long
def test_few_positives_get_their_canaries_in_a_run_of_their_own(log, tmp_path, capsys):
    options = [log, "--label=click", "--epochs=1", "--batch-size=256"]
    plain = evaluate(tmp_path, *options, guards=["label-dp:1"])[1]["label-dp:1"]
    assert "informed" not in capsys.readouterr().out
    document, runs = evaluate(tmp_path, *options, "--max-leak=0.75", "--details", guards=["label-dp:1"])
    assert "informed" in capsys.readouterr().out
    assert runs["label-dp:1"]["test_auc"] == pytest.approx(plain["test_auc"], abs=1e-6)
    assert runs["label-dp:1"]["trials"][0]["canary_leaks"]["informed"]["positives"] > 300
    assert (document["recommended"], runs["label-dp:1"]["judgement"]["basis"]) == ("label-dp:1", "proof")


def test_groups_come_from_the_partners_columns_or_from_those_that_are_named(log):
    task, rows = Task.of(read_table(log), "click", partner=["theirs", "mine"]), np.arange(4000)
    tokens, words = task.group_tokens(rows)
    assert words == "As codes: theirs. In bins: mine." and tokens.shape == (6000, 2)
    tokens, words = task.with_roles([], ["theirs"]).group_tokens(rows)
    assert words == "As codes: theirs." and len(np.unique(tokens)) == 20


def test_pooled_labels_are_refused_if_no_column_repeats(tmp_path, capsys):
    (tmp_path / "log.csv").write_text("who,y\n" + "".join(f"u{i},{i % 2}\n" for i in range(500)))
    assert main(["evaluate", str(tmp_path / "log.csv"), "--label=y", "--guard=pooled"]) == 2
    assert "nearly unique: who" in capsys.readouterr().err


@pytest.mark.long
def test_integer_codes_with_rare_labels_get_pooled_labels_with_no_further_flag(tmp_path):
    rng = np.random.default_rng(0)
    shop, slot = rng.integers(1, 150, size=(2, 30_000))
    bought = rng.random(30_000) < np.where(rng.random(150) < 0.1, 0.1, 0.002)[shop]
    np.savetxt(tmp_path / "log.csv", np.c_[shop, slot, bought], "%d", ",", header="a,b,y", comments="")
    document, runs = evaluate(tmp_path, tmp_path / "log.csv", "--label=y", "--epochs=3", guards=["pooled"])
    assert list(runs) == ["pooled", "none", "frozen"]
    assert (
        runs["none"]["test_auc"] > 0.78
        and runs["pooled"]["test_auc"] > 0.79 > 0.7 > runs["frozen"]["test_auc"]
    )
    assert "Pooled labels (pooled) cost" in document["verdict"] and "As codes: a, b." in document["groups"]


@pytest.mark.long
def test_pooled_labels_learn_within_their_proof(log, tmp_path):
    options = [
        "--label=click",
        "--epochs=2",
        "--batch-size=128",
        "--max-leak=0.75",
        "--canaries=0.1",
    ]
    document, runs = evaluate(tmp_path, log, *options, guards=["pooled:0.758"])
    assert document["recommended"] == "pooled:0.758"
    assert runs["pooled:0.758"]["judgement"]["bound"] == pytest.approx(0.731, abs=0.001)
    assert runs["pooled:0.758"]["shareable_auc"] > 0.75 > runs["pooled:0.758"]["worst_canary_leak"]


@pytest.mark.long
def test_our_own_features_reach_the_partner_only_if_they_are_named(tmp_path, capsys):
    rng = np.random.default_rng(0)
    score, other = rng.normal(size=(2, 8000))
    sold = score + rng.logistic(size=8000) > 0.5
    rows = np.column_stack([rng.normal(size=8000), score, other, sold * rng.integers(5, 99, 8000), sold])
    np.savetxt(tmp_path / "log.csv", rows, "%.3f", ",", header="theirs,score,other,paid,sold", comments="")
    options = [tmp_path / "log.csv", "--label=sold", "--partner=theirs", "--epochs=1", "--batch-size=128"]

    def read(*flags):
        document, runs = evaluate(tmp_path, *options, *flags, guards=["label-dp:1"])
        found = runs["label-dp:1"]["trials"][0]["feature_leaks"]
        return document, {name: each["leak"]["auc"] for name, each in found.items()}

    document, hidden = read()
    assert max(hidden.values()) < 0.77  # What the randomised labels tell.
    assert (
        document["giveaway_columns"] == ["paid"] and "'paid' gives the label away" in capsys.readouterr().err
    )
    document, shown = read("--shadow-inputs=score", "--drop=paid")
    assert shown["score"] > 0.9 and shown["other"] < 0.56
    assert document["runs"][0]["judgement"]["basis"] == "own feature score"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.csv --label click", "absent.csv"),
        ("{log}", "--label"),
        ("{log} --label clik", "click"),
        ("{log} --label theirs", "--positive"),
        ("{log} --label click --partner click", "names the label"),
        ("{log} --label click --partner nope", "nope"),
        ("{log} --label click --drop when,theirs,mine", "no feature"),
        ("{log} --label when --positive 7", "both classes"),
        ("{log} --label click --json {log}", "input file"),
        ("{log} --label click --guard none --groups theirs", "--guard pooled"),
        ("{log} --label click --groups click", "reveal"),
        ("{log} --label click --partner theirs --groups mine", "reveal"),
        ("{log} --label click --shadow-inputs theirs", "not our own"),
        ("--guard marvell", "sum-kl"),
        ("--guard sum-kl:-1", "above 0"),
        ("--guard none:1", "no strength"),
        ("--label click", "FILE"),
        ("--json /absent/out.json", "does not exist"),
        ("--max-leak 0.7 --canaries 0", "--canaries"),
    ],
)
def test_bad_input_gets_one_message(log, capsys, arguments, message):
    assert main(["evaluate", *arguments.format(log=log).split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.long
def test_what_each_guard_stops_on_the_bank_data(data_dir, tmp_path):
    options = ["--label", "y", "--drop", "duration", "--epochs", 1, "--canaries", 0.1]
    guards = ["none", "max-norm", "sum-kl:0.16", "sum-kl-paper:0.16"]
    runs = evaluate(tmp_path, data_dir / "bank-additional-full.csv.gz", *options, guards=guards)[1]
    leaks = {guard: run["leak_auc"] for guard, run in runs.items()}
    assert leaks["none"]["norm"] >= 0.9
    assert all(leaks[guard]["norm"] < 0.6 for guard in guards[1:])
    assert all(leaks["sum-kl:0.16"][attack] < 0.65 for attack in GRADIENT_ATTACKS)
    assert leaks["sum-kl-paper:0.16"]["residual"] > 0.95
    assert (
        runs["sum-kl:0.16"]["canary_auc"]["probe"] < 0.65 < runs["sum-kl-paper:0.16"]["canary_auc"]["probe"]
    )


@pytest.mark.long
def test_gain_kept_on_movielens(data_dir):
    task = Task.of(read_table(data_dir / "movielens-small-ratings.csv.gz"), "rating", positive=">=4.5")
    least = {"max-norm": 0.7, "sum-kl-paper": 0.7, "sum-kl": 0.5, "label-dp:1": 0.55, "label-dp:2": 0.8}
    split, settings = task.split(0), Settings(epochs=6, batch_size=1024, seeds=(0,))
    experiment = Experiment(task, table_blueprint(WideAndDeep(), task, split), settings, 0)
    auc = {
        guard: experiment.train(
            parse_guard(guard), Watch(split, settings, 0, (), AttackThread())
        ).utility.test_auc
        for guard in ("none", "frozen", *least)
    }
    assert auc["none"] - auc["frozen"] > 0.1, "a guard that sends zeros must lose the partner's gain"
    for guard, share in least.items():
        assert (auc[guard] - auc["frozen"]) / (auc["none"] - auc["frozen"]) >= share


@pytest.mark.long
@pytest.mark.parametrize("epochs", [1, 10])
def test_on_canaries_the_best_attack_reaches_label_dps_bound_and_none_exceeds_it(log, tmp_path, epochs):
    options = ["--label", "click", "--epochs", epochs, "--canaries", 0.5, "--batch-size", 512]
    log.write_text(log.read_text().replace("0,0\n", "0,1\n").replace("5,0\n", "5,1\n"))  # More positives.
    runs = evaluate(tmp_path, log, *options, guards=["label-dp:1", "none"][: 1 + (epochs == 1)])[1]
    best = {guard: max(run["canary_auc"].values()) for guard, run in runs.items()}
    assert best["label-dp:1"] == pytest.approx(0.731, abs=0.04)
    assert best.get("none", 1) > 0.99


@pytest.mark.long
def test_no_guard_is_recommended_over_the_limit(log, tmp_path, capsys):
    options = ["--label", "click", "--epochs", 1, "--max-leak", 0.6, "--canaries", 0.1]
    document, _ = evaluate(tmp_path, log, *options, guards=["frozen", "label-dp:2", "label-dp:3"])
    assert document["recommended"] is None
    assert "the nearest is label-dp:2, at 0." in " ".join(capsys.readouterr().out.split())


@pytest.mark.long
def test_the_report_is_self_contained_and_escapes_names(log, tmp_path):
    log.write_text(log.read_text().replace("mine", "<script>alert(1)</script>\x1b[2J"))
    options = [
        "--label=click",
        "--epochs=1",
        "--seeds=2",
        "--max-leak=1",
        "--canaries=0.1",
        f"--report={tmp_path}/out.html",
    ]
    document, runs = evaluate(tmp_path, log, *options, guards=["isotropic:25", "sum-kl:0.16"])
    page = (tmp_path / "out.html").read_text()
    assert "<script" not in page and "\x1b" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert page.count("src=") == page.count('src="data:image/svg+xml') == 1
    assert "http:" not in page and "https:" not in page
    assert document["recommended"] == "sum-kl:0.16"
    assert "Use sum-kl:0.16" in page
    first, second = (trial["utility"]["test_auc"] for trial in runs["sum-kl:0.16"]["trials"])
    assert runs["sum-kl:0.16"]["margins"]["test_auc"] == pytest.approx(
        12.706 * abs(first - second) / 2, rel=1e-3
    )


def test_a_diverged_run_names_its_guard():
    scores = {"test": Scores(np.full(4, np.nan), np.array([0, 1, 0, 1], np.float32))}
    with pytest.raises(InputError, match="diverged under sum-kl"):
        Utility.of(parse_guard("sum-kl"), scores, 1, None)


@pytest.mark.long
def test_sum_kl_spreads_its_budget_over_the_epochs(log, tmp_path):
    options = ["--label=click", "--epochs=8", "--batch-size=512", "--canaries=0.5"]
    guarded = evaluate(tmp_path, log, *options, guards=["sum-kl:0.16"])[1]["sum-kl:0.16"]
    assert guarded["privacy"]["sum_kl"] == pytest.approx(0.16)
    assert guarded["canary_auc"]["accumulated_informed"] < 0.68
    assert guarded["judgement"]["basis"] != "proof"


@pytest.mark.long
def test_it_shares_a_gpu_and_runs_when_keras_would_choose_xla(log):
    printed = run_python(
        f"""
import os, tensorflow as tf
real, card = tf.config.list_physical_devices, tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")
tf.config.list_physical_devices = lambda kind=None: [*real(kind), *[card] * (kind in (None, "GPU"))]
tf.config.get_visible_devices = tf.config.list_physical_devices
os.environ.pop("TF_FORCE_GPU_ALLOW_GROWTH", None)
from tf_labelguard.cli import main
flags = "--label=click --epochs=1 --max-leak=0.75 --canaries=0.1".split()
assert main(["evaluate", {str(log)!r}, *flags]) == 0
assert os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
"""
    )
    assert "pooled:0.758" in printed
