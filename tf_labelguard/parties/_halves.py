"""A party's half of the model, and how its columns become that half's inputs.

A user's model takes the columns as they are. A model for any table takes them encoded, and cannot be built
until the training rows are known. A blueprint hides that difference.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np
import pyarrow as pa
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard._base._errors import InputError
from tf_labelguard.evaluate import TableModel
from tf_labelguard.evaluate._halves import Encoding
from tf_labelguard.parties._batches import Encode
from tf_labelguard.parties._cut import CutSpec
from tf_labelguard.parties._schedule import BatchSchedule
from tf_labelguard.parties._spool import Spool
from tf_labelguard.serving._table_inputs import TableInputs
from tf_labelguard.tabular import Encoder, Features, InputSpec, raw_columns
from tf_labelguard.tabular._arrow import table_of
from tf_labelguard.tabular._inputs import arrow_inputs
from tf_labelguard.tabular._stream_encoder import fit_encoder
from tf_labelguard.tabular._table import listing

EXAMPLE_ROWS = 8


def flat_argument(cut: Sequence[Any], features: Sequence[Any]) -> Any:
    parts = [*cut, *features]
    return parts if len(parts) > 1 else parts[0]


class Front(NamedTuple):
    """`columns` gives rows as a request holds them, and `layer` turns those into inputs inside the export."""

    names: Sequence[str]  # Of the columns.
    columns: Encode
    layer: Callable[[Mapping[str, tf.Tensor]], Mapping[str, tf.Tensor]] = dict
    declared: Mapping[str, Any] = MappingProxyType({})  # The types and open axes of columns, where known.


@dataclass(frozen=True)
class Half:
    """`names` are the inputs that come from this party's columns, in the model's order.

    Attributes:
        front: For some of the inputs, what an export needs in order to feed them, and nothing of the others.
        arrange: Makes a head's argument of the cut's tensors and the inputs `names`.
        cut_structure: How a head wants the cut, if not as one tensor or a list.
    """

    model: keras.Model
    names: Sequence[str]
    encode: Encode
    front: Callable[[Sequence[str]], Front]
    shadow_inputs: Sequence[str] = ()
    arrange: Callable[[Sequence[Any], Sequence[Any]], Any] = flat_argument
    cut_structure: Any = None

    def cut_in_structure(self, cut: Sequence[Any]) -> Any:
        if self.cut_structure is None:
            return flat_argument(cut, ())
        return keras.tree.pack_sequence_as(self.cut_structure, cut)


class HalfBuilder(Protocol):
    """`inputs` are the columns to read, or None for all."""

    cut: CutSpec

    @property
    def inputs(self) -> Mapping[str, InputSpec] | None: ...

    @property
    def required_columns(self) -> Sequence[str]:
        """Those that the model names."""

    @property
    def signature(self) -> str:
        """Differs between models that cannot share a checkpoint."""

    def fit(self, spool: Spool, schedule: BatchSchedule, names: Sequence[str]) -> dict[str, Any]:
        """What `build` needs to know of the columns `names`, as JSON. It stays with the weights."""

    def build(self, fitted: Mapping[str, Any], spool: Spool, names: Sequence[str]) -> Half: ...


@dataclass
class OwnModel:
    """The user's half. Each input is fed the column of its name."""

    model: keras.Model
    cut: CutSpec
    tensors: Mapping[str, Any]  # The symbolic inputs, by column.
    shadow_inputs: Sequence[str] = ()
    arrange: Callable[[Sequence[Any], Sequence[Any]], Any] = flat_argument
    cut_structure: Any = None

    @property
    def inputs(self) -> dict[str, InputSpec]:
        return {name: InputSpec(x.dtype, tuple(x.shape[1:])) for name, x in self.tensors.items()}

    @property
    def required_columns(self) -> Sequence[str]:
        return list(self.tensors)

    @property
    def signature(self) -> str:
        shapes = [tuple(weight.shape) for weight in self.model.weights]
        return repr((str(self.cut), self.inputs, shapes, sorted(self.shadow_inputs)))

    def fit(self, spool: Spool, schedule: BatchSchedule, names: Sequence[str]) -> dict[str, Any]:
        return {}

    def build(self, fitted: Mapping[str, Any], spool: Spool, names: Sequence[str]) -> Half:
        def front(inputs: Sequence[str]) -> Front:
            columns = functools.partial(arrow_inputs, inputs={name: self.inputs[name] for name in inputs})
            return Front(inputs, columns, declared={name: self.tensors[name] for name in inputs})

        return Half(
            self.model,
            list(self.tensors),
            functools.partial(arrow_inputs, inputs=self.inputs),
            front,
            shadow_inputs=self.shadow_inputs,
            arrange=self.arrange,
            cut_structure=self.cut_structure,
        )


@dataclass
class TableHalf:
    """A half for any table.

    Attributes:
        make: Takes the encoded groups by name, and the positive rate (None for a head as release 0.1.0 built
            it). The model's inputs are the cut, if it is a head, and any of NAME_ids and NAME_numbers.
        group: The name for the columns. Those in `shadow_columns` are the group "shadow" instead.
    """

    make: TableModel
    cut: CutSpec
    group: str
    shadow_columns: Sequence[str] = ()
    seed: int | None = None
    inputs: None = field(default=None, init=False)

    @property
    def required_columns(self) -> Sequence[str]:
        return self.shadow_columns

    @property
    def signature(self) -> str:
        return repr((str(self.cut), sorted(self.shadow_columns)))

    def fit(self, spool: Spool, schedule: BatchSchedule, names: Sequence[str]) -> dict[str, Any]:
        encoders = {
            group: fit_encoder(map(spool.features, schedule.training_numbers() if columns else ()), columns)
            for group, columns in self._groups(names).items()
        }
        positives = sum(int(spool.labels(numbers).sum(dtype=int)) for numbers in schedule.training_numbers())
        return self.document(encoders, schedule.training_rows, positives / schedule.training_rows)

    @staticmethod
    def document(encoders: Mapping[str, Encoder], rows: int, positive_rate: float | None) -> dict[str, Any]:
        stored = {group: encoder.to_dict() for group, encoder in encoders.items()}
        return {"encoders": stored, "training_rows": rows, "positive_rate": positive_rate}

    def build(self, fitted: Mapping[str, Any], spool: Spool, names: Sequence[str]) -> Half:
        encoders = {group: Encoder.from_dict(each) for group, each in fitted.get("encoders", {}).items()}
        known = {group: {*each.scalers, *each.vocabularies} for group, each in encoders.items()}
        if known != {group: set(columns) for group, columns in self._groups(names).items()}:
            raise InputError(
                f"The last run had other columns than {listing(names) or 'none'}, or another model. Give it "
                "the same columns and `shadow_inputs`, or leave out `warm_start`."
            )

        def encode(rows: pa.RecordBatch) -> dict[str, np.ndarray]:
            table = table_of(rows)
            return _by_input({group: _pair(each.transform(table)) for group, each in encoders.items()})

        def front(inputs: Sequence[str]) -> Front:
            read = {
                group: each for group, each in encoders.items() if any(x.startswith(group) for x in inputs)
            }
            columns = [name for name in names if any(name in known[group] for group in read)]
            return Front(
                columns,
                lambda rows: raw_columns(table_of(rows), columns, np.arange(rows.num_rows)),
                _EncodedInputs(read),
            )

        if self.seed is not None:
            keras.utils.set_random_seed(self.seed)
        model = Encoding.from_dict(fitted).half(self.make).model
        offered = _by_input(dict.fromkeys(encoders, (None, None)))
        inputs = [x.name for x in model.inputs if x.name in offered]
        in_shadow = [name for name in inputs if name.startswith("shadow_")]
        return Half(model, inputs, encode, front, in_shadow)

    def _groups(self, names: Sequence[str]) -> dict[str, list[str]]:
        groups = {self.group: [name for name in names if name not in self.shadow_columns]}
        return groups | ({"shadow": list(self.shadow_columns)} if self.shadow_columns else {})


def _pair(features: Features) -> tuple[np.ndarray, np.ndarray]:
    return features.ids, features.numeric


def _by_input(groups: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    return {
        f"{group}_{kind}": values
        for group, pair in groups.items()
        for kind, values in zip(("ids", "numbers"), pair, strict=True)
    }


class _EncodedInputs(keras.layers.Layer):
    def __init__(self, encoders: Mapping[str, Encoder]) -> None:
        super().__init__(autocast=False)
        self._groups = tuple(encoders)
        for group, encoder in encoders.items():  # An export finds no table inside a dict of layers.
            setattr(self, group, TableInputs(encoder))
        self.built = True

    def call(self, columns: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return _by_input({group: getattr(self, group)(columns) for group in self._groups})


def in_structure(model: keras.Model, names: Sequence[str], inputs: Mapping[str, Any]) -> Any:
    """`inputs` as the partner's half takes them. `names` are in the order of its flattened inputs."""
    if (graph := _compat.graph_of(model)) is None:
        return inputs["features"] if list(names) == ["features"] else {name: inputs[name] for name in names}
    return keras.tree.pack_sequence_as(graph.input, [inputs[name] for name in names])
