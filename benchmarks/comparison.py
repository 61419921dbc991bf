"""The guards on public data: `comparison.py movielens|rare|bank [PLOT.svg]`, `shadow` or `large [ROWS]`."""

import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import duckdb
import keras
import keras_rs
import numpy as np
import public_data
from markdown_table import print_header, print_row
from sklearn.metrics import roc_auc_score

import tf_labelguard as lg
from tf_labelguard._base._files import write_text
from tf_labelguard.evaluate import Task
from tf_labelguard.evaluate._blueprint import Blueprint, UsersModel, table_blueprint
from tf_labelguard.evaluate._plan import Settings, default_guards
from tf_labelguard.evaluate._report import frontier
from tf_labelguard.evaluate._results import Trial
from tf_labelguard.evaluate._training import Experiment
from tf_labelguard.evaluate._watch import AttackThread, Watch
from tf_labelguard.tabular import Column, Table

MAX_LEAK = 0.75
HAND_PICKED = "pooled:0.9"  # The mildest strength within the limit.


class Case(NamedTuple):
    """`further` are tried beside the default guards. A user who knows the data would drop `useless`."""

    task: Callable[[], Task]
    further: list[str]
    useless: list[str]
    groups: list[str]
    has_dcn: bool = True


CASES = {
    "movielens": Case(
        public_data.movielens,
        ["sum-kl-paper:0.16", "pooled:0.056"],  # The last has epsilon 1.
        [],
        ["userId", "movieId"],
    ),
    "rare": Case(public_data.rare, [], ["visitor", "time"], ["campaign", "site"]),
    "bank": Case(
        public_data.bank, [], [], ["nr.employed", "month", "poutcome", "contact", "job"], has_dcn=False
    ),
}


def disguised(task: Task) -> Table:
    """Every category as a plain integer, under a name that says nothing. The label is "y"."""
    columns = {f"x{place}": task.table.columns[name] for place, name in enumerate(task.partner)}
    numbers = {name: Column.from_numbers(column.values) for name, column in columns.items()}
    return Table(task.table.rows, {**numbers, "y": Column.from_numbers(task.labels)})


def stock_dcn(task: Task) -> tuple[Task, Blueprint]:
    """A Deep & Cross Network on the ID columns, with Keras's defaults. The partner holds the embeddings."""
    ids = {name: column for name, column in task.table.columns.items() if column.kind == "categorical"}

    def build() -> keras.Model:
        inputs = [keras.Input([], dtype="int64", name=name) for name in ids]
        vectors = [keras.layers.Embedding(ids[x.name].distinct, 16)(x) for x in inputs]
        hidden = keras_rs.layers.FeatureCross()(keras.layers.Concatenate(name="cut")(vectors))
        for width in (128, 64):
            hidden = keras.layers.Dense(width, "relu")(hidden)
        return keras.Model(inputs, keras.layers.Dense(1)(hidden))

    arrays = {name: column.values.astype(np.int64) for name, column in ids.items()}
    task = replace(task, partner=list(ids), arrays=arrays)
    return task, UsersModel(build, "cut").blueprint(task)


def unattacked(task: Task, blueprint: Blueprint, guard: str, settings: Settings) -> Trial:
    """Trains as the comparison does for its test AUC, with no attacks."""
    split = task.split(0)
    if not settings.separate_canary_run:
        split = split.with_canaries(settings.canary_share, 0)
    experiment = Experiment(task, blueprint, settings, 0, task.group_tokens(split.train)[0])
    return experiment.train(lg.guards.parse(guard), Watch(split, settings, 0, (), AttackThread()))


def guards_on(name: str, plot: str | None = None) -> None:
    case = CASES[name]
    task = case.task()
    split = task.split(0)
    # Generated rows are scored by their true probabilities, since 60 test positives would blur every figure.
    truth = (public_data.conversions(task.table.rows, 0)[1] if name == "rare" else task.labels)[split.test]

    def auc(trial: Trial) -> float:
        logits = trial.scores["test"].logits
        classes = np.repeat([1, 0], len(logits))
        return roc_auc_score(classes, np.tile(logits, 2), sample_weight=np.concatenate([truth, 1 - truth]))

    def cells(value: float, aucs: dict[str, float]) -> list[str]:
        return [f"{value:.3f}", f"{(value - aucs['frozen']) / (aucs['none'] - aucs['frozen']):.0%}"]

    defaults = [spec.text for spec in default_guards(MAX_LEAK, split.positive_rate, sweep=False)]
    options = {"label": "y", "guards": [*defaults, *case.further], "max_leak": MAX_LEAK, "all_attacks": False}
    result = lg.evaluate.compare(lg.reference.WideAndDeep(), disguised(task), **options)
    with_no_flags = replace(result, runs=result.runs[: len(defaults)])
    print(with_no_flags, end="\n\n", flush=True)
    if plot:
        write_text(plot, frontier(result))
    reference = {run.spec.text: auc(run.trials[0]) for run in result.runs}
    dcn = {}
    if case.has_dcn:
        subject = stock_dcn(task)
        dcn = {guard: auc(unattacked(*subject, guard, result.settings)) for guard in reference}

    print_header("Guard", "Leak at most", "Test AUC", "Gain kept", *["DCN's AUC", "DCN's gain"] * bool(dcn))
    families = list(dict.fromkeys(guard.partition(":")[0] for guard in defaults))
    for run in sorted(result.runs, key=lambda run: [run.spec.text.startswith(x) for x in families[::-1]]):
        guard, judgement = run.spec.text, result.judgement(run)
        print_row(
            f"`{guard}`" + (", recommended" if run is with_no_flags.recommended() else ""),
            f"{judgement.bound:.3f}{', proven' if judgement.proven else ''}" if judgement else "",
            *cells(reference[guard], reference),
            *(cells(dcn[guard], dcn) if dcn else ()),
        )
    known = replace(task, partner=[x for x in task.partner if x not in case.useless], groups=case.groups)
    blueprint = table_blueprint(lg.reference.WideAndDeep(), known, split)
    picked = auc(unattacked(known, blueprint, HAND_PICKED, result.settings))
    print_row(f"`{HAND_PICKED}`, with chosen flags", "", *cells(picked, reference), *["", ""] * bool(dcn))


def shadow() -> None:
    """Adult at epsilon 1, with the predictive columns as our own: what hiding them from the shadow costs."""
    partner = ["workclass", "fnlwgt", "race", "native-country"]
    task = Task.of(public_data.adult(), "income", positive=">50K", partner=partner)
    print_header("The shadow reads", "Served head's AUC", "Shareable model's AUC")
    for name, read in (("The cut alone, the default", []), ("All our columns too", task.own)):
        blueprint = table_blueprint(lg.reference.WideAndDeep(), replace(task, shadow=read), task.split(0))
        utility = unattacked(task, blueprint, "label-dp:1", Settings(6, 1024, (0,))).utility
        print_row(name, f"{utility.test_auc:.3f}", f"{utility.shareable_auc:.3f}")


def large(rows: str = "10000000") -> None:
    """The peak memory of `labelguard evaluate` on generated rows in Criteo's layout."""

    def uniform(salt: int) -> str:
        return f"(hash(i, {salt}) % 1000000007 / 1000000007)"

    # Six columns of nearly unique IDs, as a click log has, and twenty of 3 to 100,000 values.
    levels = [*[10**7] * 6, *(round(3 * 1.73**k) for k in range(20))]
    columns = {"label": f"({uniform(200)} < 0.5 * {uniform(50)})::INTEGER"}
    for k in range(13):
        columns[f"I{k}"] = f"CASE WHEN {uniform(k)} > 0.2 THEN pow(1000, {uniform(k + 50)})::INTEGER END"
    for k, count in enumerate(levels):
        columns[f"C{k}"] = f"printf('%08x', hash(pow({count}, {uniform(k + 100)})::BIGINT) % 4294967296)"
    with tempfile.TemporaryDirectory() as folder:
        query = f"SELECT {', '.join(columns.values())} FROM range({int(rows)}) AS t(i)"
        duckdb.sql(f"COPY ({query}) TO '{folder}/train.txt' (DELIMITER '\t', HEADER false)")
        command = [sys.executable, "-m", "tf_labelguard", "evaluate", f"{folder}/train.txt", "--label=label"]
        options = [f"--columns={','.join(columns)}", "--epochs=1", "--batch-size=8192", "--guard=pooled"]
        subprocess.run([*command, *options], check=True)
    print(f"Peak {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    command, *arguments = sys.argv[1:]
    if command in CASES:
        guards_on(command, *arguments)
    else:
        {"shadow": shadow, "large": large}[command](*arguments)
