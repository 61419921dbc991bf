"""From a party's columns to its half of the model, for the comparison, the parties and the audits.

A Keras model takes each column as it is, through `NamedInputs`. A `TableModel` takes them through an
`Encoding`, and cannot be built until the training rows are known. A `Half` hides that difference.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.evaluate._table_model import EncodedColumns, TableModel
from tf_labelguard.serving._table_inputs import TableInputs
from tf_labelguard.tabular import Encoder, InputSpec, Table, model_inputs

_PARTNER, _OWN, _SHADOW = "partner", "own", "shadow"


class Front(NamedTuple):
    """What an export needs in order to feed some of a half's inputs, and nothing of the others.

    Attributes:
        names: The columns that a request holds.
        columns: Gives a table's rows as a request holds them.
        layer: Turns those into the inputs, inside the export.
        declared: The columns' types and open axes, where they are known.
    """

    names: Sequence[str]
    columns: Callable[[Table], dict[str, np.ndarray]]
    layer: Callable[[Mapping[str, tf.Tensor]], Mapping[str, tf.Tensor]] = dict
    declared: Mapping[str, keras.KerasTensor] = MappingProxyType({})


class Half(NamedTuple):
    """One party's model, and how its columns feed it.

    Attributes:
        names: The model's inputs that come from this party's columns, in the model's order.
        shadow_inputs: Those of them that may shape the partner's gradient.
    """

    model: keras.Model
    names: Sequence[str]
    feed: "NamedInputs | Encoding"
    shadow_inputs: Sequence[str] = ()


@dataclass(frozen=True)
class NamedInputs:
    """Feeds each of a Keras model's symbolic inputs the column of its name."""

    tensors: Mapping[str, keras.KerasTensor]

    @property
    def specs(self) -> dict[str, InputSpec]:
        return {name: InputSpec(x.dtype, tuple(x.shape[1:])) for name, x in self.tensors.items()}

    def encode(self, rows: Table) -> dict[str, np.ndarray]:
        return model_inputs(rows, self.specs)

    def front(self, inputs: Sequence[str]) -> Front:
        chosen = NamedInputs({name: self.tensors[name] for name in inputs})
        return Front(inputs, chosen.encode, declared=chosen.tensors)


@dataclass(frozen=True)
class Encoding:
    """What one party learnt of its training rows: all that building its half of a `TableModel` needs.

    Each group of columns, "partner", "own" or "shadow", feeds the inputs GROUP_ids and GROUP_numbers.
    """

    encoders: Mapping[str, Encoder]
    training_rows: int
    positive_rate: float | None = None

    @classmethod
    def for_partner(cls, batches: Iterable[Table], columns: Sequence[str], training_rows: int) -> "Encoding":
        return cls({_PARTNER: Encoder.fit_batches(batches, columns, codes=True)}, training_rows)

    @classmethod
    def for_head(
        cls,
        batches: Callable[[], Iterable[Table]],
        columns: Sequence[str],
        training_rows: int,
        *,
        positive_rate: float,
        shadow_columns: Sequence[str] = (),
    ) -> "Encoding":
        """`batches()` starts a pass over the training rows. `shadow_columns` are among `columns`."""
        groups = {_OWN: [name for name in columns if name not in shadow_columns]}
        if shadow_columns:
            groups[_SHADOW] = list(shadow_columns)
        encoders = {
            group: Encoder.fit_batches(batches(), names, codes=True) for group, names in groups.items()
        }
        return cls(encoders, training_rows, positive_rate)

    def to_dict(self) -> dict[str, Any]:
        encoders = {group: encoder.to_dict() for group, encoder in self.encoders.items()}
        return {
            "encoders": encoders,
            "training_rows": self.training_rows,
            "positive_rate": self.positive_rate,
        }

    @classmethod
    def from_dict(cls, document: Mapping[str, Any]) -> "Encoding":
        encoders = {group: Encoder.from_dict(each) for group, each in document["encoders"].items()}
        return cls(encoders, document["training_rows"], document["positive_rate"])

    @property
    def columns(self) -> list[str]:
        return [name for encoder in self.encoders.values() for name in encoder.columns]

    @property
    def shadow_columns(self) -> list[str]:
        return self.encoders[_SHADOW].columns if _SHADOW in self.encoders else []

    @property
    def categorical(self) -> list[str]:
        """The columns that later files must be read as categories in, whatever they look like then."""
        encoders = self.encoders.values()
        return [name for each in encoders for name in each.vocabularies if name not in each.scalers]

    def half(self, model: TableModel, *, partners: int = 1) -> Half:
        """A new half. A head takes a cut from each partner, and then its inputs that have width."""
        groups = {group: self._inputs(group) for group in (_PARTNER, _OWN, _SHADOW) if group in self.encoders}
        inputs = [x for columns in groups.values() for x in (columns.ids, columns.numbers)]
        if _PARTNER in groups:
            partner = keras.Model(inputs, model.partner(groups[_PARTNER]), name="partner")
            return Half(partner, [x.name for x in inputs], self)
        cut_names = ["cut"] if partners == 1 else [f"cut_{number}" for number in range(partners)]
        cuts = [keras.Input([model.cut_width], name=name) for name in cut_names]
        own = [x for x in inputs if x.shape[1]]
        logit = model.head(cuts, list(groups.values()), self.positive_rate)
        head = keras.Model([*cuts, *own] if own or partners > 1 else cuts[0], logit, name="head")
        names = [x.name for x in own]
        return Half(head, names, self, [name for name in names if name.startswith(_SHADOW)])

    def _inputs(self, group: str) -> EncodedColumns:
        encoder = self.encoders[group]
        return EncodedColumns(
            keras.Input([len(encoder.vocabularies)], dtype="int32", name=f"{group}_ids"),
            keras.Input([encoder.numeric_width], name=f"{group}_numbers"),
            encoder.vocabulary_size,
            self.training_rows,
        )

    def encode(self, rows: Table) -> dict[str, np.ndarray]:
        inputs: dict[str, np.ndarray] = {}
        for group, encoder in self.encoders.items():
            features = encoder.transform(rows)
            inputs |= {f"{group}_ids": features.ids, f"{group}_numbers": features.numeric}
        return inputs

    def front(self, inputs: Sequence[str]) -> Front:
        read = {
            group: each for group, each in self.encoders.items() if any(x.startswith(group) for x in inputs)
        }

        def columns(rows: Table) -> dict[str, np.ndarray]:
            return {name: x for each in read.values() for name, x in each.as_requested(rows).items()}

        return Front([name for each in read.values() for name in each.columns], columns, _EncodedInputs(read))


class _EncodedInputs(keras.layers.Layer):
    """`Encoding.encode` in stock ops."""

    def __init__(self, encoders: Mapping[str, Encoder]) -> None:
        super().__init__(autocast=False)
        self._groups = tuple(encoders)
        for group, encoder in encoders.items():  # An export finds no table inside a dict of layers.
            setattr(self, group, TableInputs(encoder))
        self.built = True

    def call(self, columns: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        inputs = {}
        for group in self._groups:
            inputs[f"{group}_ids"], inputs[f"{group}_numbers"] = getattr(self, group)(columns)
        return inputs
