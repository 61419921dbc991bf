"""New copies of a split model, whoever wrote it, and the arrays that feed them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard.evaluate._halves import Encoding, NamedInputs, require_one_logit
from tf_labelguard.evaluate._plan import Split, Task
from tf_labelguard.evaluate._table_model import TableModel
from tf_labelguard.split import SplitModel, protect
from tf_labelguard.tabular import Column, InputSpec, Table, binary_labels, model_inputs, time_order

_MOST_COLUMNS_OF_AN_INPUT = 64


@dataclass(frozen=True)
class Blueprint:
    """How to build and feed a model on one split of the rows.

    Attributes:
        assemble: Takes the keywords of `SplitModel`, and returns a new, uncompiled one with one logit.
        inputs: An array for each of the model's inputs, by name, with a row for each of the table's.
        optimizer: Returns a new optimizer, as `TableModel.optimizer` does.
    """

    assemble: Callable[..., SplitModel]
    inputs: Mapping[str, np.ndarray]
    optimizer: Callable[..., keras.optimizers.Optimizer]

    def features(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        return {name: array[rows] for name, array in self.inputs.items()}


def table_blueprint(model: TableModel, task: Task, split: Split) -> Blueprint:
    """Vocabularies and scales come from the training rows, and from no others."""
    rows = task.table.take(split.train)
    theirs = Encoding.for_partner([rows], task.partner, rows.rows)
    ours = Encoding.for_head(
        lambda: [rows], task.own, rows.rows, positive_rate=split.positive_rate, shadow_columns=task.shadow
    )

    def assemble(**options: Any) -> SplitModel:
        partner, head = theirs.half(model), ours.half(model)
        return SplitModel(partner.model, head.model, shadow_inputs=head.shadow_inputs, **options)

    own = {name: array for name, array in ours.encode(task.table).items() if array.shape[1]}
    return Blueprint(assemble, theirs.encode(task.table) | own, model.optimizer)


class UsersModel:
    """Builds the model once at the start, so that a wrong cut is refused before any data is read."""

    def __init__(
        self,
        build: Callable[[], Any],
        cut: str | Sequence[str] | None,
        partner_inputs: Sequence[str] | None = None,
        optimizer: Any = "adam",
    ) -> None:
        _checks.not_keras_2(build=build, optimizer=optimizer)
        if isinstance(build, keras.Layer) or not callable(build):
            raise InputError("build must be a function that returns a new model for each guard.")
        self._build, self._cut, self._optimizer = build, cut, optimizer
        self._first = self._split(build(), partner_inputs)
        self.specs = NamedInputs(self._first.declared_inputs()).specs

    def _split(self, built: Any, partner_inputs: Sequence[str] | None = None) -> SplitModel:
        if isinstance(built, SplitModel):
            built = built.partner, built.head
        try:
            if isinstance(built, tuple) and len(built) == 2:
                return SplitModel(built[0], require_one_logit(built[1]), guard="none")
            if self._cut:
                return protect(
                    require_one_logit(built), cut=self._cut, partner_inputs=partner_inputs, guard="none"
                )
        except ValueError as error:
            raise InputError(str(error)) from error
        raise InputError("Give `cut`, the layers whose outputs cross, or return (partner, head) from build.")

    def task(
        self, data: Any, label: str | None, positive: str | None, time: str | None, max_rows: int
    ) -> Task:
        """`data` is a table with the column `label`, `(features, labels)`, or an iterable of such pairs."""
        if isinstance(data, Table):
            table, labels = data, binary_labels(data, label, positive).values
            if label in (*self.specs, time):
                raise InputError(f"The label, {label!r}, is also an input, or `time`. Use features only.")
            arrays = model_inputs(table, self.specs)
        elif label is None and positive is None:
            features, labels = _joined(data, list(self.specs), max_rows)
            table = Table(len(labels), dict(_columns(features)))
            arrays = {name: _as_input(name, features[name], spec) for name, spec in self.specs.items()}
        else:
            raise InputError("`label` and `positive` are for a table or a path, not for (features, labels).")
        order, model = time_order(table, time) if time else None, self._first
        return Task(table, labels, model.partner_inputs, model.own_inputs, order, arrays=arrays, label=label)

    def blueprint(self, task: Task) -> Blueprint:
        def assemble(**options: Any) -> SplitModel:
            new = self._split(self._build())
            if {*map(id, new.trainable_variables)} & {*map(id, self._first.trainable_variables)}:
                raise InputError(
                    "The function returned the same layers twice, so one guard would inherit another's "
                    "training. Make all layers inside it."
                )
            # Keras numbers inputs that have no name anew in each copy, so all take the first copy's names.
            options |= {"partner_inputs": task.partner, "own_inputs": task.own, "shadow_inputs": task.shadow}
            options["partner_pretrained"] = True  # It may load weights, since nothing is sent to anyone.
            return SplitModel(new.partner, new.head, dtype=new.dtype_policy, **options)

        return Blueprint(assemble, task.arrays, self._new_optimizer)

    def _new_optimizer(self, steps_per_epoch: int | None = None) -> keras.optimizers.Optimizer:
        if isinstance(self._optimizer, keras.optimizers.Optimizer):
            return type(self._optimizer).from_config(self._optimizer.get_config())
        made = self._optimizer() if callable(self._optimizer) else keras.optimizers.get(self._optimizer)
        _checks.not_keras_2(optimizer=made)
        return made


def _joined(data: Any, names: list[str], max_rows: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The features by name and the labels, of one pair or of all batches."""
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data[1], tuple):
        return _checked(tuple(data), names)
    batches, rows = [], 0
    for batch in data if isinstance(data, Iterable) else [data]:
        batches.append(_checked(batch, names))
        rows += len(batches[-1][1])
        if rows > max_rows:
            raise InputError(f"The data set has over {max_rows:,} rows. Take a sample, or raise `max_rows`.")
    if not batches:
        raise InputError("The data set has no rows.")
    features = {name: _stacked([part[name] for part, _ in batches]) for name in batches[0][0]}
    return features, np.concatenate([labels for _, labels in batches])


def _checked(batch: Any, names: list[str]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    if not isinstance(batch, tuple) or len(batch) != 2 or np.ndim(batch[1]) == 0:
        raise InputError("data must be (features, labels), a data set of such batches, or a table or path.")
    features, labels = _by_name(batch[0], names), np.asarray(batch[1])
    if labels.shape[1:] not in ((), (1,)) or not np.isin(labels, (0, 1)).all():
        raise InputError("The labels must be 0 or 1, one for each row.")
    for name, values in features.items():
        if values.shape[:1] != labels.shape[:1]:
            raise InputError(f"The feature {name!r} has shape {values.shape}, for {len(labels):,} labels.")
    return features, labels.reshape(-1).astype(np.float32)


def _stacked(parts: list[np.ndarray]) -> np.ndarray:
    """Batches of lists may each be padded to their own length."""
    if len({part.shape[1:] for part in parts}) == 1:
        return np.concatenate(parts)
    lists = [tf.RaggedTensor.from_tensor(part, ragged_rank=part.ndim - 1) for part in parts]
    return tf.concat(lists, axis=0).to_tensor().numpy()


def _by_name(features: Any, names: list[str]) -> dict[str, np.ndarray]:
    if hasattr(features, "keys") and (isinstance(features, Mapping) or set(names) <= set(features.keys())):
        if missing := [name for name in names if name not in features]:
            raise InputError(f"The features lack the inputs {missing}. Add them, or rename the inputs.")
        return {name: np.asarray(features[name]) for name in features}
    parts = features if isinstance(features, tuple | list) else [features]
    if len(parts) != len(names):
        raise InputError(f"The model takes the inputs {names}. Give the features as a dict by those names.")
    return {name: np.asarray(part) for name, part in zip(names, parts, strict=True)}


def _as_input(name: str, values: np.ndarray, spec: InputSpec) -> np.ndarray:
    if {values.shape[1:], spec.shape} == {(), (1,)}:
        values = values.reshape(-1, *spec.shape)
    shape_fits = tf.TensorShape(spec.shape).is_compatible_with(values.shape[1:])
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


def _columns(features: Mapping[str, np.ndarray]) -> Iterable[tuple[str, Column]]:
    """The features that have one value a row, and the columns of narrow numeric matrices as `name[index]`."""
    for name, values in features.items():
        if values.shape[1:] in ((), (1,)):
            yield name, _column(values.reshape(-1))
        elif values.ndim == 2 and values.dtype.kind == "f" and values.shape[1] <= _MOST_COLUMNS_OF_AN_INPUT:
            yield from ((f"{name}[{index}]", _column(part)) for index, part in enumerate(values.T))


def _column(values: np.ndarray) -> Column:
    if values.dtype.kind == "M":
        return Column.from_numbers(values.astype("datetime64[us]").astype(np.int64) / 1e6)
    if values.dtype.kind in "biuf":
        return Column.from_numbers(values.astype(np.float64))
    levels, codes = np.unique([str(value) for value in values], return_inverse=True)
    return Column.from_codes(codes, levels.tolist())
