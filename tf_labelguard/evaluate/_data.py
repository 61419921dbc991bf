"""Turns the forms of data that `compare` takes into a `Task`."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard.evaluate._task import Task
from tf_labelguard.tabular import (
    Column,
    InputSpec,
    Table,
    binary_labels,
    model_inputs,
    read_table,
    time_order,
)

MAX_ROWS = 2_000_000
_MOST_COLUMNS_OF_AN_INPUT = 64


def task_for_any_columns(
    data: Any,
    partner: Sequence[str] | None,
    *,
    label: str | None,
    positive: str | None,
    time: str | None,
    max_rows: int = MAX_ROWS,
    seed: int = 0,
) -> Task:
    """For a model that adapts to the table."""
    table = _table(data, None, max_rows, seed)
    if table is None or label is None:
        raise InputError("The reference model takes a table or a path, with label= to name its label column.")
    return Task.of(table, label, positive=positive, partner=partner, time=time)


def task_for_inputs(
    data: Any,
    specs: Mapping[str, InputSpec],
    partner: list[str],
    own: list[str],
    *,
    label: str | None,
    positive: str | None,
    time: str | None,
    max_rows: int = MAX_ROWS,
    seed: int = 0,
) -> Task:
    """For a model that reads only the inputs in `specs`."""
    table = _table(data, specs, max_rows, seed)
    if table is None:
        if label is not None or positive is not None:
            raise InputError(
                "label= and positive= are for a table or a path. Give arrays as (features, labels)."
            )
        task = _task_from_arrays(data, specs, partner, own, time, max_rows)
    elif label is None:
        raise InputError("Name the table's label column with label=.")
    elif label in (*specs, time):
        raise InputError(
            f"The label, {label!r}, is also an input of the model, or --time. Use features only."
        )
    else:
        labels, order = (
            binary_labels(table, label, positive).values,
            time_order(table, time) if time else None,
        )
        task = Task(table, labels, partner, own, order, arrays=model_inputs(table, specs), label=label)
    return task


def _table(data: Any, inputs: Mapping[str, InputSpec] | None, max_rows: int, seed: int) -> Table | None:
    if isinstance(data, str | os.PathLike):
        return read_table(data, max_rows=max_rows, seed=seed, inputs=inputs)
    return data if isinstance(data, Table) else None


def _task_from_arrays(
    data: Any,
    specs: Mapping[str, InputSpec],
    partner: list[str],
    own: list[str],
    time: str | None,
    max_rows: int,
) -> Task:
    """`data` is `(features, labels)`, or an iterable of such batches."""
    features, labels = _joined(data, list(specs), max_rows)
    labels = np.asarray(labels)
    if labels.shape[1:] not in ((), (1,)) or labels.ndim == 0 or not np.isin(labels, (0, 1)).all():
        raise InputError("The labels must be 0 or 1, one for each row.")
    for name, values in features.items():
        if values.shape[:1] != labels.shape[:1]:
            raise InputError(f"The feature {name!r} has shape {values.shape}, for {len(labels):,} labels.")
    table = Table(len(labels), {name: _column(values) for name, values in _scalars(features)})
    arrays = {name: _as_input(name, features[name], spec) for name, spec in specs.items()}
    order = time_order(table, time) if time else None
    return Task(table, labels.reshape(-1).astype(np.float32), partner, own, order, arrays=arrays)


def _joined(data: Any, names: list[str], max_rows: int) -> tuple[dict[str, np.ndarray], Any]:
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[1], tuple):
        return _by_name(data[0], names), data[1]
    batches, rows = [], 0
    for batch in data if isinstance(data, Iterable) else [None]:
        if not isinstance(batch, tuple) or len(batch) != 2 or np.ndim(batch[1]) == 0:
            raise InputError(
                "data must be (features, labels), a data set of such batches, or a table or path with label=."
            )
        batches.append((_by_name(batch[0], names), np.asarray(batch[1])))
        rows += len(batches[-1][1])
        if rows > max_rows:
            raise InputError(f"The data set has over {max_rows:,} rows. Take a sample, or raise max_rows.")
    if not batches:
        raise InputError("The data set has no rows.")
    features = {name: _stacked([part[name] for part, _ in batches]) for name in batches[0][0]}
    return features, np.concatenate([labels for _, labels in batches])


def _stacked(parts: list[np.ndarray]) -> np.ndarray:
    """Batches of lists may each be padded to their own length."""
    shape = np.max([part.shape for part in parts], axis=0)[1:]
    joined = np.full((sum(map(len, parts)), *shape), b"" if parts[0].dtype == object else 0, parts[0].dtype)
    start = 0
    for part in parts:
        joined[(slice(start, start + len(part)), *map(slice, part.shape[1:]))] = part
        start += len(part)
    return joined


def _by_name(features: Any, names: list[str]) -> dict[str, np.ndarray]:
    if hasattr(features, "keys") and (isinstance(features, Mapping) or set(names) <= set(features.keys())):
        if missing := [name for name in names if name not in features]:
            raise InputError(
                f"The features lack the model's inputs {missing}. Add them, or rename the inputs."
            )
        return {name: np.asarray(features[name]) for name in features}
    parts = features if isinstance(features, tuple | list) else [features]
    if len(parts) != len(names):
        raise InputError(f"The model takes the inputs {names}. Give the features as a dict by those names.")
    return {name: np.asarray(part) for name, part in zip(names, parts, strict=True)}


def _as_input(name: str, values: np.ndarray, spec: InputSpec) -> np.ndarray:
    if values.ndim == 1 and spec.shape == (1,):
        values = values[:, None]
    elif values.shape[1:] == (1,) and spec.shape == ():
        values = values[:, 0]
    shape_fits = values.ndim == 1 + len(spec.shape) and all(
        size in (None, found) for size, found in zip(spec.shape, values.shape[1:], strict=True)
    )
    if not shape_fits or (spec.dtype == "string") != (values.dtype.kind in "OSUT"):
        raise InputError(
            f"The input {name!r} takes {spec.dtype} rows of shape {spec.shape}, but the feature has "
            f"{values.dtype.name} rows of shape {values.shape[1:]}."
        )
    if spec.dtype == "string":
        return values.astype(object)
    with np.errstate(invalid="ignore"):
        converted = values.astype(spec.dtype)
    if converted.dtype.kind in "iu" and not np.array_equal(converted, values):
        raise InputError(f"The input {name!r} takes {spec.dtype}, which cannot hold the feature's values.")
    return converted


def _scalars(features: Mapping[str, np.ndarray]) -> Iterable[tuple[str, np.ndarray]]:
    """The features that have one value a row, and the columns of narrow numeric matrices as `name[index]`."""
    for name, values in features.items():
        if values.shape[1:] in ((), (1,)):
            yield name, values.reshape(-1)
        elif values.ndim == 2 and values.dtype.kind == "f" and values.shape[1] <= _MOST_COLUMNS_OF_AN_INPUT:
            yield from ((f"{name}[{index}]", column) for index, column in enumerate(values.T))


def _column(values: np.ndarray) -> Column:
    if values.dtype.kind == "M":
        return Column.from_numbers(values.astype("datetime64[us]").astype(np.int64) / 1e6)
    if values.dtype.kind in "biuf":
        return Column.from_numbers(values.astype(np.float64))
    levels, codes = np.unique([str(value) for value in values], return_inverse=True)
    return Column.from_codes(codes, levels.tolist())


def columns_of(task: Task, inputs: Sequence[str]) -> list[str]:
    """The table's columns that hold these inputs."""
    return [name for name in task.table.columns if name in inputs or name.rpartition("[")[0] in inputs]


def with_roles(task: Task, shadow_inputs: Sequence[str], groups: Sequence[str]) -> Task:
    for name in shadow_inputs:
        if name not in task.own:
            own = ", ".join(map(repr, task.own)) or "none, as --partner or the cut leaves us no feature"
            raise InputError(f"--shadow-inputs names {name!r}, which is not our own. Ours are {own}.")
    task.table.require(groups, "--groups")
    for name in groups:
        if name == task.label or name in columns_of(task, task.own):
            raise InputError(
                f"--groups names {name!r}, which the gradient would then reveal. Name the partner's columns."
            )
    return replace(task, shadow=list(dict.fromkeys(shadow_inputs)), groups=list(dict.fromkeys(groups)))
