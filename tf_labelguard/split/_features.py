"""Says which feature is whose, and brings a user's data into forms that Keras takes."""

import operator
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.split._graph import listed

_WHOLE = "features"
_ROWS_AT_ONCE = 65_536


@dataclass
class FeatureOwners:
    """Hands each half, and the guard, its own part of a batch's features.

    Attributes:
        row_names: The features that name a row, such as {"ids": "example_id"}. Only training reads them.
        partner: The partner's features. None gives it all that are not `own`.
        partner_structure: The structure of a Functional partner's inputs.
        order: The features of a batch that comes as a list.
        optional: Those that a batch may lack.
    """

    row_names: Mapping[str, str | Sequence[str]]
    partner: Sequence[str] | None
    partner_structure: Any
    own: Sequence[str]
    order: Sequence[str] | None
    optional: Sequence[str] = ()

    def by_name(self, x: Any) -> dict[str, Any]:
        order = self.order or (None if self.partner is None else [*self.partner, *self.own])
        if isinstance(x, Mapping):
            return self._renamed({**dict.fromkeys(self.optional), **x}, order)
        if order is None:
            if self.own:
                raise ValueError("With own_inputs=, give the features as a dict.")
            return {_WHOLE: x}
        flat = keras.tree.flatten(x)
        if len(flat) != len(order):
            raise ValueError(
                f"The model takes {listed(order)}, but got {len(flat)} arrays. Give a dict by name."
            )
        return dict(zip(order, flat, strict=True))

    def _renamed(self, x: dict[str, Any], order: Sequence[str] | None) -> dict[str, Any]:
        """One input that has no entry takes the one entry that is left, so it need not be named."""
        needed = [*(self.partner or ()), *self.own]
        if not (missing := [name for name in needed if name not in x]):
            return x
        known = {*(order or needed), *keras.tree.flatten(dict(self.row_names))}
        spare = sorted(x.keys() - known)
        if len(needed) == len(spare) == 1:
            return {**x, missing[0]: x[spare[0]]}
        flat = keras.tree.flatten([x[name] for name in spare])
        if order and len(flat) == len(order) > len(spare):
            return {**x, **dict(zip(order, flat, strict=True))}  # Dicts inside the dict.
        raise ValueError(f"The features have no {listed(missing)}. They are {listed(x)}.")

    def for_model(self, x: Any) -> dict[str, Any]:
        """The features that either half reads."""
        features = self.by_name(x)
        return {name: features[name] for name in (*self.partner_names(features), *self.own)}

    def partner_names(self, features: Mapping[str, Any]) -> list[str]:
        if self.partner is not None:
            return list(self.partner)
        others = [*self.own, self.row_names.get("ids"), self.row_names.get("looks")]
        return [name for name in features if name not in others]

    def for_partner(self, features: Mapping[str, Any]) -> Any:
        theirs = {name: features[name] for name in self.partner_names(features)}
        if self.partner_structure is not None:
            return keras.tree.pack_sequence_as(self.partner_structure, list(theirs.values()))
        return theirs[_WHOLE] if list(theirs) == [_WHOLE] else theirs

    def for_head(self, features: Mapping[str, Any]) -> dict[str, Any]:
        return {name: features[name] for name in self.own}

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
        theirs = ((name, features[name]) for name in self.partner_names(features))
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
        needed = {*(self.partner or ()), *self.own} - {*self.optional}
        if hasattr(x, "columns") and needed and needed <= {*x.columns}:
            x = dict(x.items())  # Any other data frame is one matrix, as it is for Keras.
        if not isinstance(x, Mapping):
            return x
        if self.partner is not None and needed <= x.keys():
            read = {*self.partner, *self.own, *keras.tree.flatten(dict(self.row_names))}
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
        arrays = _each(lambda part: part if tf.is_tensor(part) else np.asarray(part), (x, y, weights))
        rows = int(len(keras.tree.flatten(arrays[1])[0]) * (1 - validation_split))  # The last are held out.
        for start in range(0, rows, _ROWS_AT_ONCE):
            yield _each(operator.itemgetter(slice(start, min(start + _ROWS_AT_ONCE, rows))), arrays)
    else:
        raise ValueError(
            "This guard reads all training rows once before the first step. Give arrays, or a data set that "
            "ends and can be read again; use epochs= in place of repeat()."
        )


def _each(function: Callable[[Any], Any], arrays: Any) -> Any:
    return keras.tree.map_structure(lambda part: None if part is None else function(part), arrays)
