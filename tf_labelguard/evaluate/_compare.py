"""Trains a model once for each guard and seed."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tf_labelguard import guards as registry
from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard.evaluate import _data, _sweep
from tf_labelguard.evaluate._canaries import CanaryPlan, plan_canaries, with_canaries
from tf_labelguard.evaluate._comparison import Comparison
from tf_labelguard.evaluate._results import Run, Settings
from tf_labelguard.evaluate._table_model import TableModel
from tf_labelguard.evaluate._task import Task
from tf_labelguard.tabular import Giveaway, find_giveaways

if TYPE_CHECKING:
    from tf_labelguard.evaluate._blueprint import UsersModel

Progress = Callable[[registry.GuardSpec, float], None]


def compare(
    build: Callable[[], Any] | TableModel,
    data: Any,
    *,
    cut: str | Sequence[str] | None = None,
    guards: Sequence[str] | None = None,
    max_leak: float | None = None,
    label: str | None = None,
    positive: str | None = None,
    partner: Sequence[str] | None = None,
    time: str | None = None,
    shadow_inputs: Sequence[str] = (),
    groups: Sequence[str] = (),
    epochs: int = 6,
    batch_size: int = 1024,
    optimizer: Any = "adam",
    seed: int = 0,
    seeds: int = 1,
    canaries: float | None = None,
    sweep: bool = False,
    guard_options: Mapping[str, Any] | None = None,
    max_rows: int = _data.MAX_ROWS,
    on_progress: Progress | None = None,
) -> Comparison:
    """Trains your model under each guard, attacks the gradients that it sends, and recommends a guard.

    It seeds the global generators of Python, NumPy and TensorFlow, so that each guard gets the same start.

    Args:
        build: Returns a new, uncompiled Keras model with one logit at each call. It may instead return
            `(partner, head)` or a `SplitModel`, and `cut` is then not needed. `reference.WideAndDeep()`
            stands for the reference model.
        data: `(features, labels)`, where `features` has an array for each input, by name or in order; a
            finite data set of such batches; or a `tabular.Table` or a path, with `label`.
        cut: The layers whose outputs cross, as in `protect`.
        guards: Names as on the command line. Register your own with `guards.register`.
        max_leak: The AUC that a recommended guard's leak must stay within.
        label, positive: A table's label column, and which of its values are positive.
        partner: All the features that the partner holds.
        time: A feature by which the latest rows are the test rows.
        shadow_inputs: Our own features that may shape the partner's gradient under label DP.
        groups: The partner's features by whose values the guard `pooled` counts positives.
        epochs, batch_size: Of each guard's training.
        optimizer: A Keras optimizer, its name, or a function that returns one.
        seed, seeds: The first seed, and how many to run.
        canaries: The share of training labels to replace by random ones. By default none without
            `max_leak`, and with it as many as the positive rate calls for.
        sweep: Without `guards`, try several strengths that suit the positive rate.
        guard_options: Keywords such as `distance_correlation`, for each guard that takes them.
        max_rows: A larger file is sampled.
        on_progress: Called after each step with the guard, and that step's share of the guard's work.

    Example:
        def build():
            ad = keras.Input([], dtype="int64", name="ad")
            return keras.Model(ad, keras.layers.Dense(1)(keras.layers.Embedding(10, 4, name="tower")(ad)))

        ads = np.arange(500) % 10
        data = ({"ad": ads}, ads < 3)
        result = lg.evaluate.compare(build, data, cut="tower", guards=["max-norm"], epochs=1)
        print(result)  # With max_leak=0.75, result.recommended() is the guard to use.
    """
    for name, value in (
        ("epochs", epochs),
        ("batch_size", batch_size),
        ("seeds", seeds),
        ("max_rows", max_rows),
    ):
        _checks.count(name, value)
    _checks.count("seed", seed, least=0)
    check_limits(max_leak, canaries)
    specs = None if guards is None else parse_guards(_names(guards))
    reading: dict[str, Any] = {
        "label": label,
        "positive": positive,
        "time": time,
        "max_rows": max_rows,
        "seed": seed,
    }
    partner = None if partner is None else _names(partner)
    model: TableModel | UsersModel
    if isinstance(build, TableModel):
        model, task = build, _data.task_for_any_columns(data, partner, **reading)
    else:
        model = users = users_model(build, cut, partner_inputs=partner, optimizer=optimizer)
        task = _data.task_for_inputs(data, users.specs, users.partner_inputs, users.own_inputs, **reading)
    task = _data.with_roles(task, _names(shadow_inputs), _names(groups))
    return run_comparison(
        model,
        task,
        choose_guards(task, specs, sweep=sweep),
        plan(
            task, Settings(epochs, batch_size, tuple(range(seed, seed + seeds)), max_leak=max_leak), canaries
        ),
        source=source_name(data) if isinstance(data, str | os.PathLike) else "Your data",
        giveaways=giveaways_of(task),
        guard_options=guard_options,
        on_progress=on_progress,
    )


def users_model(build: Callable[[], Any], cut: str | Sequence[str] | None, **options: Any) -> "UsersModel":
    from tf_labelguard.evaluate._blueprint import UsersModel  # It loads TensorFlow.

    return UsersModel(build, cut, **options)


def _names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def check_limits(max_leak: float | None, canaries: float | None) -> None:
    if max_leak is not None and not 0.5 <= max_leak <= 1:
        raise InputError(f"max_leak must be an AUC from 0.5 to 1, but is {max_leak!r}.")
    if canaries is not None and not 0 <= canaries <= 0.5:
        raise InputError(f"canaries must be a share from 0 to 0.5, but is {canaries!r}.")
    if max_leak is not None and canaries == 0:
        raise InputError(
            "--max-leak is judged on canaries. Give --canaries a share above 0, or leave it out."
        )


def parse_guards(names: Sequence[str]) -> list[registry.GuardSpec]:
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(
            "Give the guards by name, such as ['none', 'label-dp:1'], since each run needs a new one. "
            "lg.guards.register names a guard of your own."
        )
    return [registry.parse(name) for name in dict.fromkeys(names)]


def choose_guards(
    task: Task, named: list[registry.GuardSpec] | None, *, sweep: bool
) -> list[registry.GuardSpec]:
    """Those that were `named`, or else the ones that suit the task."""
    if named is None:
        names = _sweep.sweep(float(task.labels.mean(dtype=float))) if sweep else _sweep.DEFAULT_GUARDS
        pooled = _sweep.POOLED if sweep else _sweep.POOLED[-1:]
        return parse_guards([*names, *(pooled if task.groups else ())])
    pooling = [spec.text for spec in named if spec.needs_groups]
    if pooling and not task.groups:
        raise InputError(f"{pooling[0]} needs --groups COLS: the partner's columns to count positives by.")
    if task.groups and not pooling:
        raise InputError("--groups is for pooled labels. Add --guard pooled:0.758.")
    return named


def source_name(path: str | os.PathLike[str]) -> str:
    name = os.path.basename(os.path.abspath(path))
    return name if name.isprintable() else ascii(name)


def giveaways_of(task: Task) -> list[Giveaway]:
    return find_giveaways(task.table, task.labels, _data.columns_of(task, [*task.partner, *task.own]))


def plan(task: Task, settings: Settings, canaries: float | None) -> Settings:
    """`settings` with the canaries: the share given, or those that a limit needs. Refuses too few rows."""
    for seed in settings.seeds:  # Now, and not after an hour of training.
        split = task.split(seed)
    wanted = canaries is None and settings.max_leak is not None
    chosen = plan_canaries(split) if wanted else CanaryPlan(canaries or 0.0)
    return replace(
        settings, canary_share=chosen.share, canary_boost=chosen.boost, separate_canary_run=chosen.separate
    )


def run_comparison(
    model: "TableModel | UsersModel",
    task: Task,
    specs: Sequence[registry.GuardSpec],
    settings: Settings,
    *,
    source: str,
    synthetic: bool = False,
    giveaways: Sequence[Giveaway] = (),
    guard_options: Mapping[str, Any] | None = None,
    on_progress: Progress | None = None,
) -> Comparison:
    from tf_labelguard.evaluate._blueprint import table_blueprint
    from tf_labelguard.evaluate._trial import Experiment  # It loads TensorFlow.

    runs = [Run(spec, []) for spec in specs]
    canaries = CanaryPlan(settings.canary_share, settings.canary_boost, settings.separate_canary_run)
    for seed in settings.seeds:
        split = task.split(seed)
        experiment = Experiment(
            task=task,
            blueprint=table_blueprint(model, task, split)
            if isinstance(model, TableModel)
            else model.blueprint(task),
            split=split,
            canary_split=with_canaries(split, canaries, seed) if canaries.share else None,
            settings=settings,
            seed=seed,
            guard_options=guard_options or {},
        )
        passes = len(settings.seeds) * settings.epochs * (1 + canaries.separate)
        share = 1 / (passes * -(-len(split.train) // settings.batch_size))
        for run in runs:
            on_step = functools.partial(on_progress or (lambda *_: None), run.spec, share)
            run.trials.append(experiment.trial(run.spec, on_step))
    return Comparison(
        source=source,
        synthetic=synthetic,
        rows=len(task.labels),
        positives=int(task.labels.sum(dtype=int)),
        partner_columns=task.partner,
        own_columns=task.own,
        settings=settings,
        runs=runs,
        shadow_columns=task.shadow,
        sampled_from=task.table.sampled_from,
        giveaways=list(giveaways),
    )
