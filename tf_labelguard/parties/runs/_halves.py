"""Finds a party's half in what `serve` or `connect` was given, and builds it once the rows are known."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard._base._errors import InputError
from tf_labelguard.evaluate import TableModel
from tf_labelguard.evaluate._halves import Encoding, Half, NamedInputs, require_one_logit
from tf_labelguard.parties.rows._schedule import Schedule
from tf_labelguard.parties.rows._spool import Spool
from tf_labelguard.parties.wire._cut import Cut, CutTensor
from tf_labelguard.split import SplitModel
from tf_labelguard.split._graph import names_of
from tf_labelguard.split._outputs import Outputs
from tf_labelguard.tabular import InputSpec, Table
from tf_labelguard.tabular._table import listing

_PAST_THE_TABLE = "is not in [0,"  # In TensorFlow's error for a bad index.


@dataclass(frozen=True)
class HalfSpec:
    """What is known of a half before any row is read.

    Attributes:
        feed: How columns become a Keras model's inputs. A `TableModel` gets its own from the rows.
        outputs, public: A head's outputs by name, and those whose labels the partner has.
        shadow_columns: Our own columns that may shape the partner's gradient.
        whole: The `SplitModel` of which this is a half, if it came in one.
    """

    model: keras.Model | TableModel
    cut: Cut
    feed: NamedInputs | None = None
    outputs: Sequence[str] = ()
    public: Sequence[str] = ()
    shadow_columns: Sequence[str] = ()
    whole: SplitModel | None = None

    @property
    def is_head(self) -> bool:
        return bool(self.outputs)

    @property
    def inputs(self) -> Mapping[str, InputSpec] | None:
        """The columns to read, or None for all."""
        return self.feed.specs if self.feed else None

    @property
    def named_columns(self) -> Sequence[str]:
        return list(self.feed.tensors) if self.feed else self.shadow_columns

    @property
    def signature(self) -> str:
        """Differs between models that cannot share a checkpoint."""
        if isinstance(self.model, TableModel):
            return repr((str(self.cut), sorted(self.shadow_columns)))
        shapes = [tuple(weight.shape) for weight in self.model.weights]
        return repr((str(self.cut), self.inputs, shapes, sorted(self.shadow_columns)))

    def argument(self, half: Half, cut: Sequence[Any], inputs: Mapping[str, Any]) -> Any:
        """What `half.model` is called on. A partner's half takes no cut."""
        own = {name: inputs[name] for name in half.names}
        if self.whole is None or half.model is not self.model:
            return keras.tree.pack_sequence_as(_graph_of(half.model).input, [*cut, *own.values()])
        if self.is_head:
            return self.whole.label_side().argument(cut, own)
        return self.whole.partner_side().argument(own)

    def predict(self, half: Half, cut: Sequence[Any], inputs: Mapping[str, Any]) -> list[tf.Tensor]:
        """Each output of `half`, in float32 unless it is a mask."""
        outputs = keras.tree.flatten(half.model(self.argument(half, cut, inputs), training=False))
        return [tf.cast(output, tf.float32) if output.dtype.is_floating else output for output in outputs]

    def fit(self, spool: Spool, schedule: Schedule, columns: Sequence[str]) -> dict[str, Any]:
        """What `build` needs to know of the training rows, as JSON. It stays with the weights."""
        if self.feed:
            return {}

        def tables() -> Iterator[Table]:
            return map(spool.features, schedule.training_numbers())

        rows = schedule.training_rows
        if not self.is_head:
            return Encoding.for_partner(tables(), columns, rows).to_dict()
        rate = spool.positives(schedule.training_numbers()) / rows
        return Encoding.for_head(
            tables, columns, rows, positive_rate=rate, shadow_columns=self.shadow_columns
        ).to_dict()

    def build(self, fitted: Mapping[str, Any], columns: Sequence[str]) -> Half:
        if self.feed:
            return Half(self.model, self.named_columns, self.feed, self.shadow_columns)
        encoding = Encoding.from_dict(fitted) if fitted else None
        wanted = set(columns), set(self.shadow_columns)
        if encoding is None or (set(encoding.columns), set(encoding.shadow_columns)) != wanted:
            raise InputError(
                f"The last run had other columns than {listing(columns) or 'none'}, or another model. Give "
                "it the same columns and `shadow_inputs`, or leave out `warm_start`."
            )
        return encoding.half(self.model, partners=len(self.cut))

    def require_usable(self, spool: Spool) -> None:
        """Finds a value that a Keras model cannot take before training starts, and not hours into it."""
        if self.feed and self.feed.tensors:
            for numbers in spool.ids.chunks():
                self._try_extremes(self.feed.encode(spool.features(numbers)))

    def _try_extremes(self, inputs: Mapping[str, np.ndarray]) -> None:
        extremes = {name: _extreme_rows(x) for name, x in inputs.items() if x.dtype.kind in "iuf"}
        if not extremes:
            return
        if (outputs := self._outputs_for(inputs, np.concatenate(list(extremes.values())))) is None:
            names = [name for name, rows in extremes.items() if self._outputs_for(inputs, rows) is None]
            raise InputError(
                f"A value in {listing(names)} lies outside the model's embedding table. Enlarge the table, "
                "or put a Hashing or IntegerLookup layer before it."
            )
        if not is_finite(outputs) and (names := [name for name in extremes if np.isnan(inputs[name]).any()]):
            raise InputError(
                f"Values are missing in {listing(names)}, and the model would learn NaN from them. Fill them "
                "in, or let the model replace them."
            )

    def _outputs_for(self, inputs: Mapping[str, np.ndarray], rows: np.ndarray) -> list[tf.Tensor] | None:
        """None if these rows hold an index past a table. Any other error is left for a step to name."""
        features = {name: tf.constant(values[rows]) for name, values in inputs.items()}
        cut = [tf.constant(ones) for ones in self.cut.ones(len(rows))] if self.is_head else []
        try:
            with tf.device("CPU"):  # A GPU gives zeros for a bad index.
                return self.predict(self.build({}, ()), cut, features)
        except tf.errors.InvalidArgumentError as error:
            return None if _PAST_THE_TABLE in error.message else []


def partner_spec(model: keras.Model | TableModel) -> HalfSpec:
    if isinstance(model, TableModel):
        return HalfSpec(model, _table_cut(model, 1))
    if isinstance(model, SplitModel):
        return HalfSpec(
            model.partner, Cut.of(model.cut_specs.items()), _feed(model, model.partner_inputs), whole=model
        )
    graph = _graph_of(model)
    names = sorted(graph.output) if isinstance(graph.output, Mapping) else [""] * len(graph.outputs)
    cut = Cut.of(getattr(model, "cut_specs", {}).items() or zip(names, graph.outputs, strict=True))
    return HalfSpec(model, cut, NamedInputs(dict(zip(names_of(graph.input), graph.inputs, strict=True))))


def head_spec(
    model: keras.Model | TableModel,
    partners: int,
    cut_tensors: int | None,
    shadow_inputs: Sequence[str],
    public: Sequence[str],
) -> HalfSpec:
    if isinstance(model, TableModel):
        if public:
            raise InputError("`public` names outputs of your own `model`. The reference model has only one.")
        return HalfSpec(model, _table_cut(model, partners), outputs=["label"], shadow_columns=shadow_inputs)
    if isinstance(model, SplitModel):
        return _head_of(model)
    graph, specs = _require_logits(_graph_of(model)), getattr(model, "cut_specs", {})
    if isinstance(graph.input, Mapping):
        raise InputError("A head alone must take a list: the cut's tensors, and then your own inputs.")
    if (count := cut_tensors or len(specs) or partners) > len(graph.inputs):
        raise InputError(f"The cut has {count} tensors, but the head only {len(graph.inputs)} inputs.")
    crossing, own = graph.inputs[:count], {x.name: x for x in graph.inputs[count:]}
    if unknown := [name for name in shadow_inputs if name not in own]:
        raise InputError(
            f"`shadow_inputs` names {listing(unknown)}, but the head's own inputs are "
            f"{listing(own) or 'none'}."
        )
    names = list(specs) if len(specs) == count else [x.name if partners > 1 else "" for x in crossing]
    outputs = Outputs(graph.output, graph.output_names, public)
    cut = Cut.of(zip(names, crossing, strict=True))
    return HalfSpec(model, cut, NamedInputs(own), outputs.names, outputs.public, shadow_inputs)


def _head_of(model: SplitModel) -> HalfSpec:
    side, cut, feed = model.label_side(), Cut.of(model.cut_specs.items()), _feed(model, model.own_inputs)
    if side.graph is not None:
        _require_logits(side.graph)
    seen = side.shadow_inputs if model.guard.shareable_head else ()
    return HalfSpec(model.head, cut, feed, side.outputs.names, side.outputs.public, seen, model)


def _feed(model: SplitModel, names: Sequence[str]) -> NamedInputs:
    return NamedInputs({name: model.declared_inputs()[name] for name in names})


def _table_cut(model: TableModel, partners: int) -> Cut:
    return Cut([CutTensor("", (model.cut_width,), "float32")] * partners)


def _graph_of(model: object) -> keras.Model:
    if not isinstance(model, keras.Model) or (graph := _compat.graph_of(model)) is None:
        raise InputError(
            "`model` must be a SplitModel, a TableModel, or a half that starts with keras.Input, which names "
            "its columns. Call a subclassed half on such inputs, and wrap it in keras.Model."
        )
    return graph


def _require_logits(head: keras.Model) -> keras.Model:
    for output in head.outputs:
        is_only = len(head.outputs) == 1
        require_one_logit(head if is_only else keras.Model(keras.utils.get_source_inputs(output), output))
    return head


def _extreme_rows(values: np.ndarray) -> np.ndarray:
    """The rows with the least and the largest value. NumPy takes a NaN for both."""
    return np.unravel_index([values.argmin(), values.argmax()], values.shape)[0]


def is_finite(arrays: Sequence[keras.Variable | tf.Tensor | np.ndarray]) -> bool:
    floats = (array for array in arrays if tf.as_dtype(array.dtype).is_floating)
    return all(np.isfinite(np.asarray(array, np.float64)).all() for array in floats)
