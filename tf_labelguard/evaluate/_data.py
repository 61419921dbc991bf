"""Turns the forms of data that `compare` takes into a `Task` for a user's Keras model."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard.evaluate._task import Task
from tf_labelguard.tabular import Column, InputSpec, Table, binary_labels, model_inputs, time_order

if TYPE_CHECKING:
    from tf_labelguard.evaluate._blueprint import UsersModel

_MOST_COLUMNS_OF_AN_INPUT = 64


def task_from_table(
    table: Table, model: "UsersModel", label: str, positive: str | None, time: str | None
) -> Task:
    if label in (*model.specs, time):
        raise InputError(
            f"The label, {label!r}, is also an input of the model, or `time`. Use features only."
        )
    labels = binary_labels(table, label, positive).values
    order = time_order(table, time) if time else None
    arrays = model_inputs(table, model.specs)
    return Task(table, labels, model.partner_inputs, model.own_inputs, order, arrays=arrays, label=label)


def task_from_arrays(data: Any, model: "UsersModel", time: str | None, max_rows: int) -> Task:
    """`data` is `(features, labels)`, or an iterable of such batches."""
    features, labels = _joined(data, list(model.specs), max_rows)
    labels = np.asarray(labels)
    if labels.shape[1:] not in ((), (1,)) or labels.ndim == 0 or not np.isin(labels, (0, 1)).all():
        raise InputError("The labels must be 0 or 1, one for each row.")
    for name, values in features.items():
        if values.shape[:1] != labels.shape[:1]:
            raise InputError(f"The feature {name!r} has shape {values.shape}, for {len(labels):,} labels.")
    table = Table(len(labels), {name: _column(values) for name, values in _scalars(features)})
    arrays = {name: _as_input(name, features[name], spec) for name, spec in model.specs.items()}
    order = time_order(table, time) if time else None
    labels = labels.reshape(-1).astype(np.float32)
    return Task(table, labels, model.partner_inputs, model.own_inputs, order, arrays=arrays)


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
