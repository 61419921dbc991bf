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

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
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
        return {**vars(self), "encoders": {group: each.to_dict() for group, each in self.encoders.items()}}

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


def require_one_logit(model: object) -> keras.Model:
    """Returns `model` if it is a Keras model whose only output is one logit for each row."""
    _checks.not_keras_2(model=model)
    if not isinstance(model, keras.Model):
        raise InputError(f"The function must return a Keras model, but returned a {type(model).__name__}.")
    if not getattr(model, "outputs", None):
        raise InputError("The model's inputs are unknown. Build it from keras.Input, one for each column.")
    shapes = [tuple(output.shape) for output in model.outputs]
    if len(shapes) != 1 or shapes[0][1:] not in ((), (1,)):
        raise InputError(f"The model must give one logit for each row, but gives the shapes {shapes}.")
    if _ends_in_probability(model):
        raise InputError("The model gives a probability. Remove its last sigmoid, so that it gives a logit.")
    return model


def _ends_in_probability(model: keras.Model) -> bool:
    # `operations` lists layers and keras.ops alike, with the one that gives the output last.
    steps = model.layers if isinstance(model, keras.Sequential) else model.operations
    reshapes = keras.layers.Flatten | keras.layers.Reshape | keras.layers.Identity
    last = next(step for step in reversed(steps) if not isinstance(step, reshapes))
    if isinstance(last, keras.Model) and isinstance(last, keras.Sequential | keras.Function):
        return _ends_in_probability(last)
    squashes = (keras.activations.sigmoid, keras.activations.softmax)
    return getattr(last, "activation", None) in squashes or type(last).__name__ in ("Sigmoid", "Softmax")
