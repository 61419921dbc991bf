"""`compare` and `--model`, on models that are not ours."""

import json
import runpy
from collections import Counter
from unittest import mock

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import tf_labelguard as lg
from tf_labelguard._base._errors import InputError
from tf_labelguard.cli import main
from tf_labelguard.evaluate import Task
from tf_labelguard.evaluate._blueprint import UsersModel

MODEL = """
import keras
from keras import layers

def build(activation=None):
    site = keras.Input([], dtype="string", name="site")
    seen = keras.Input([None], dtype="int64", name="seen")
    basket = keras.Input([1], name="basket")
    vector = layers.Embedding(3, 4)(layers.StringLookup(vocabulary=["007", "7"])(site))
    tower = layers.Dense(4, name="tower")(vector)
    history = layers.Embedding(9, 2, mask_zero=True, name="history")(seen)
    joined = layers.Concatenate()([tower, layers.GlobalAveragePooling1D()(history), basket])
    return keras.Model([site, seen, basket], layers.Dense(1, activation, kernel_initializer="zeros")(joined))

def probability():
    return build("sigmoid")

def broken():
    return 1 / 0

ONE = build()
def cached():
    return ONE
"""
GUARD = """
import tf_labelguard as lg

@lg.guards.register("halved")
class Halved(lg.NoiseGuard):
    def perturb(self, gradients, labels):
        return gradients / 2
"""
COMMAND = ["evaluate", "log.parquet", "--label=bought", "--epochs=1", "--json=out.json"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """The label follows whether the site is written 007 or 7."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lg.guards._registry, "_ENTRIES", dict(lg.guards._registry._ENTRIES))
    rng = np.random.default_rng(0)
    sites = rng.choice(["007", "7"], 5000)
    columns = {
        "site": sites,
        "seen": [rng.integers(1, 9, length) for length in rng.integers(1, 5, 5000)],
        "basket": rng.normal(size=5000),
        "unused": rng.normal(size=5000),
        "bought": rng.random(5000) < np.where(sites == "007", 0.7, 0.1),
    }
    pq.write_table(pa.table(columns), "log.parquet")
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "guard.py").write_text(GUARD)


@pytest.mark.long
def test_the_command_takes_a_model_and_a_guard_from_files(tmp_path, capsys):
    own = ["--model=model.py:build", "--cut=tower,history", "--guard-file=guard.py"]
    options = ["--guard=halved", "--guard=label-dp:1", "--max-leak=0.75", "--canaries=0.1", "--batch-size=32"]
    assert main([*COMMAND, *own, *options, "--max-rows=4000", "--report=out.html"]) == 0
    document = json.loads((tmp_path / "out.json").read_text())
    halved, private, *_ = document["runs"]
    assert (sorted(document["partner_columns"]), document["own_columns"]) == (["seen", "site"], ["basket"])
    assert halved["test_auc"] > 0.75 and private["shareable_auc"] > 0.7
    assert halved["canary_auc"]["informed"] > 0.9 and halved["judgement"]["status"] == "over"
    assert (halved["privacy"]["epsilon"], private["privacy"]["epsilon"]) == (None, 1)
    assert "basket" in halved["privacy"]["inputs"] and "basket" not in private["privacy"]["inputs"]
    assert document["recommended"] == "label-dp:1"
    assert "4,000 rows sampled from 5,000" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model=model.py:build", "--cut"),
        ("--cut=tower", "--model"),
        ("--model=model.py --cut=tower", "FILE.py:FUNCTION"),
        ("--model=absent.keras --cut=tower", "no file"),
        ("--model=model.py:nope --cut=tower", "no function nope"),
        ("--model=model.py:broken --cut=tower", "model.py, line 19: ZeroDivisionError"),
        ("--model=model.py:probability --cut=tower", "sigmoid"),
        ("--model=model.py:build --cut=towr", "towr"),
        ("--model=model.py:build --cut=tower --partner=site,seen", "seen"),
        ("--model=model.py:build --cut=tower --drop=basket", "basket"),
        ("--model=model.py:build --cut=tower --shadow-inputs=site", "not our own"),
        ("--model=model.py:build --cut=tower --report=model.py", "input file"),
        ("--model=model.py:cached --cut=tower", "same layers twice"),
    ],
)
def test_a_model_that_cannot_be_used_is_refused(capsys, flags, message):
    assert main([*COMMAND, *flags.split()]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_a_saved_model(tmp_path):
    runpy.run_path("model.py")["build"]().save("model.keras")
    assert main([*COMMAND, "--model=model.keras", "--cut=tower", "--guard=none", "--batch-size=32"]) == 0
    assert json.loads((tmp_path / "out.json").read_text())["runs"][0]["test_auc"] > 0.75


def sequential():
    return keras.Sequential([keras.Input([3]), keras.layers.Dense(4, name="tower"), keras.layers.Dense(1)])


X = np.random.default_rng(0).normal(size=(1500, 3))
Y = X[:, 0] + np.random.default_rng(1).normal(size=1500) > 0
QUICK = {"cut": "tower", "guards": ["none"], "epochs": 1, "batch_size": 64}


def test_compare_gives_one_result_for_each_form_of_data():
    forms = (X, Y), tf.data.Dataset.from_tensor_slices((X, Y)).batch(400)
    optimizer = keras.optimizers.SGD(0.5)
    arrays, batches = (lg.evaluate.compare(sequential, data, optimizer=optimizer, **QUICK) for data in forms)
    assert arrays.runs[0].utility("test_auc").mean == batches.runs[0].utility("test_auc").mean > 0.75
    assert arrays.verdict() in str(arrays)


def test_batches_of_lists_may_each_have_their_own_length():
    def build():
        seen = keras.Input([None], dtype="int64", name="seen")
        vectors = keras.layers.Embedding(3, 2, mask_zero=True)(seen)
        return keras.Model(
            seen, keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D(name="t")(vectors))
        )

    batches = [({"seen": np.full((2, width), width)}, [0, 1]) for width in (1, 2)]
    task = UsersModel(build, "t").task(batches, None, None, None, max_rows=4)
    assert task.arrays["seen"].tolist() == [[1, 0], [1, 0], [2, 2], [2, 2]]


def test_each_guard_gets_the_options_that_it_takes_and_its_progress_adds_up():
    given, progress = [], Counter()

    @lg.guards.register("noted", takes=["note"], yardstick=True)
    def noted(note):
        given.append(note)
        return lg.LeakageTap()

    options = {"guards": ["noted"], "guard_options": {"note": 7}, "canaries": 0.1, "all_attacks": False}
    options["on_progress"] = lambda guard, share: progress.update({guard.text: share})
    lg.evaluate.compare(sequential, (X, Y), **{**QUICK, **options})
    assert given == [7]
    assert progress == pytest.approx({"noted": 1, "none": 1, "frozen": 1})


@pytest.mark.parametrize(
    ("build", "data", "options", "message"),
    [
        (sequential, (X, 2 * Y - 1), {}, "0 or 1"),
        (sequential, (X[1:], Y), {}, "1,500 labels"),
        (sequential, (X[:, :2], Y), {}, "shape"),
        (sequential, X, {}, "features, labels"),
        (sequential, ({"other": X}, Y), {}, "lack"),
        (sequential, "log.parquet", {}, "label="),
        (sequential, (X, Y), {"cut": None}, "`cut`"),
        (sequential, (X, Y), {"max_leak": 75}, "0.5 to 1"),
        (sequential, (X, Y), {"guards": [object()]}, "by name"),
        (None, (X, Y), {}, "function"),
    ],
    ids=range(10),
)
def test_compare_refuses(build, data, options, message):
    with pytest.raises(InputError, match=message):
        lg.evaluate.compare(build, data, **{**QUICK, **options})


@pytest.mark.long
def test_under_a_proof_true_validation_labels_do_not_pick_the_epoch():
    """Training makes the validation rows ever worse, so by their true labels the first epoch is the best."""
    validation = Task(None, Y.astype("float32"), [], []).split(0).validation
    labels = Y ^ np.isin(np.arange(len(Y)), validation)
    monitors, stopping = [], keras.callbacks.EarlyStopping

    def spy(monitor, **options):
        monitors.append(monitor)
        return stopping(monitor, **options)

    options = {**QUICK, "guards": ["label-dp:1"], "epochs": 3, "all_attacks": False, "canaries": 0.1}
    with mock.patch("keras.callbacks.EarlyStopping", spy):
        result = lg.evaluate.compare(sequential, (X, labels), optimizer=keras.optimizers.SGD(0.1), **options)
    assert monitors == ["val_private_loss", "val_log_loss", "val_log_loss"]
    assert result.named("none").trials[0].utility.best_epoch == 1


def test_a_missing_value_that_the_model_would_learn_is_named():
    with pytest.raises(InputError, match="NaN"):
        lg.evaluate.compare(sequential, (np.where(X > 2, np.nan, X), Y), **QUICK)


@pytest.mark.long
def test_inputs_with_no_names_keep_their_order():
    def build():
        theirs, more, ours = (keras.Input([width]) for width in (1, 2, 3))
        tower = keras.layers.Dense(4, name="tower")(keras.layers.Concatenate()([theirs, more]))
        logit = keras.layers.Dense(1)(keras.layers.Concatenate()([tower, ours]))
        return keras.Model([ours, theirs, more], logit)

    data = ([np.zeros_like(X), X[:, :1], X[:, 1:]], Y)
    options = {**QUICK, "guards": ["pooled"], "canaries": 0.1, "all_attacks": False}
    result = lg.evaluate.compare(build, data, optimizer=keras.optimizers.SGD(0.5), **options)
    assert result.named("pooled").shareable_auc().mean > 0.75
