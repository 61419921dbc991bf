"""Says which feature is whose, and brings a user's data into forms that Keras takes."""

import operator
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.split._graph import listed
from tf_labelguard.split._label_side import LabelSide
from tf_labelguard.split._partner_side import WHOLE, PartnerSide
from tf_labelguard.split._tracing import each_array

_ROWS_AT_ONCE = 65_536


@dataclass(eq=False)
class FeatureOwners:
    """Hands each half, and the guard, its own part of a batch's features.

    Attributes:
        row_names: The features that name a row, such as {"ids": "example_id"}. Only training reads them.
        order: The features of a batch that comes as a list.
        declared: The symbolic inputs of both halves, once they are connected.
        users_inputs: Those of the model that `protect` took apart, in their structure.
    """

    partner: PartnerSide
    label_side: LabelSide
    row_names: Mapping[str, str | Sequence[str]]
    order: Sequence[str]
    declared: dict[str, Any] = field(default_factory=dict)
    users_inputs: Any = None

    def _needed(self) -> list[str]:
        return [*(self.partner.names or ()), *self.label_side.own_inputs]

    def _optional(self) -> list[str]:
        return [name for name, x in self.declared.items() if _compat.is_optional(x)]

    def by_name(self, x: Any) -> dict[str, Any]:
        """A batch's features, however they came."""
        needed = self._needed()
        order = self.order or needed
        if not isinstance(x, Mapping):
            if self.partner.names is None and not self.order:
                if needed:
                    raise ValueError("With own_inputs=, give the features as a dict.")
                return {WHOLE: x}
            flat = keras.tree.flatten(x)
            if len(flat) != len(order):
                raise ValueError(
                    f"The model takes {listed(order)}, but got {len(flat)} arrays. Give a dict by name."
                )
            return dict(zip(order, flat, strict=True))
        x = {**dict.fromkeys(self._optional()), **x}
        if not (missing := [name for name in needed if name not in x]):
            return x
        spare = sorted(x.keys() - {*order, *keras.tree.flatten(dict(self.row_names))})
        if len(needed) == len(spare) == 1:  # An only input need not be named.
            return {**x, missing[0]: x[spare[0]]}
        flat = keras.tree.flatten([x[name] for name in spare])
        if len(flat) == len(order) > len(spare):  # Dicts inside the dict.
            return {**x, **dict(zip(order, flat, strict=True))}
        raise ValueError(f"The features have no {listed(missing)}. They are {listed(x)}.")

    def for_model(self, x: Any) -> dict[str, Any]:
        """The features that either half reads, as tensors."""
        features = self.by_name(x)
        read = self.partner.read(features) | {name: features[name] for name in self.label_side.own_inputs}
        return dict(keras.tree.map_structure(_as_tensor, read))

    def for_guard(self, x: Any) -> dict[str, Any]:
        """The row names by their roles, and as "features" those of the partner's inputs that are dense."""
        features, found = self.by_name(x), {}
        for role, names in self.row_names.items():
            if missing := [name for name in keras.tree.flatten(names) if name not in features]:
                raise ValueError(
                    f"{role}= names {listed(missing)}, but the features are {listed(features)}. For "
                    "training, and for a private validation loss, give a dict that has it."
                )
            found[role] = features[names] if isinstance(names, str) else {n: features[n] for n in names}
        theirs = self.partner.read(features).items()
        return {**found, "features": {n: x for n, x in theirs if isinstance(x, tf.Tensor | np.ndarray)}}

    def for_keras(self, x: Any) -> Any:
        """Keras refuses NumPy's text, which IDs often are, and columns such as dates that nothing reads."""
        if isinstance(x, keras.utils.PyDataset):
            return _ConvertedBatches(x, self._batch_for_keras)
        if isinstance(x, Generator):
            return (self._batch_for_keras(batch) for batch in x)
        return self._columns_for_keras(x, lambda text: text.astype(object))

    def _batch_for_keras(self, batch: Any) -> Any:
        if not isinstance(batch, tuple | list):
            return self._columns_for_keras(batch, tf.constant)
        return self._columns_for_keras(batch[0], tf.constant), *batch[1:]

    def _columns_for_keras(self, x: Any, from_text: Callable[[np.ndarray], Any]) -> Any:
        needed = {*self._needed()} - {*self._optional()}
        if hasattr(x, "columns") and needed and needed <= {*x.columns}:
            x = dict(x.items())  # Any other data frame is one matrix, as it is for Keras.
        if not isinstance(x, Mapping):
            return x
        if self.partner.names is not None and needed <= x.keys():
            read = {*self._needed(), *keras.tree.flatten(dict(self.row_names))}
            x = {name: column for name, column in x.items() if name in read}

        def converted(column: Any) -> Any:
            column = column.to_numpy() if hasattr(column, "to_numpy") else column
            if not isinstance(column, np.ndarray) or not column.size:
                return column
            return from_text(column) if isinstance(column.flat[0], str | bytes) else column

        return {name: converted(column) for name, column in x.items()}


class _ConvertedBatches(keras.utils.PyDataset):
    def __init__(self, batches: keras.utils.PyDataset, convert: Callable[[Any], Any]) -> None:
        super().__init__(batches.workers, batches.use_multiprocessing, batches.max_queue_size)
        self._batches, self._convert = batches, convert
        self.on_epoch_begin, self.on_epoch_end = batches.on_epoch_begin, batches.on_epoch_end

    @property
    def num_batches(self) -> int | None:
        return self._batches.num_batches

    def __len__(self) -> int:
        return len(self._batches) if self.num_batches is None else self.num_batches

    def __getitem__(self, index: int) -> Any:
        return self._convert(self._batches[index])


def one_pass(x: Any, y: Any, weights: Any, validation_split: float) -> Iterator[tuple[Any, Any, Any]]:
    """The features, labels and weights that `fit` would train on, in batches."""
    if isinstance(x, keras.utils.PyDataset) and x.num_batches is not None:
        yield from (keras.utils.unpack_x_y_sample_weight(x[index]) for index in range(x.num_batches))
    elif isinstance(x, tf.data.Dataset) and x.cardinality() != tf.data.INFINITE_CARDINALITY:
        yield from map(keras.utils.unpack_x_y_sample_weight, x)
    elif y is not None:
        arrays = each_array(lambda part: part if tf.is_tensor(part) else np.asarray(part), (x, y, weights))
        rows = int(len(keras.tree.flatten(arrays[1])[0]) * (1 - validation_split))  # The last are held out.
        for start in range(0, rows, _ROWS_AT_ONCE):
            yield each_array(operator.itemgetter(slice(start, min(start + _ROWS_AT_ONCE, rows))), arrays)
    else:
        raise ValueError(
            "This guard reads all training rows once before the first step. Give arrays, or a data set that "
            "ends and can be read again; use epochs= in place of repeat()."
        )


def _as_tensor(x: Any) -> Any:
    return x if x is None or isinstance(x, keras.KerasTensor) or tf.is_tensor(x) else tf.convert_to_tensor(x)
