"""Finds a party's half in what `serve` or `connect` was given, and builds it once the rows are known."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._errors import InputError
from tf_labelguard.evaluate import TableModel
from tf_labelguard.evaluate._halves import Encoding, Half, NamedInputs
from tf_labelguard.evaluate._one_logit import require_one_logit
from tf_labelguard.parties.rows._schedule import Schedule
from tf_labelguard.parties.rows._spool import Spool
from tf_labelguard.parties.wire._cut import CutSpec, CutTensor
from tf_labelguard.split import SplitModel
from tf_labelguard.split._graph import names_of
from tf_labelguard.split._outputs import Outputs
from tf_labelguard.tabular import InputSpec, Table
from tf_labelguard.tabular._table import listing

Arrange = Callable[[Sequence[Any], Sequence[Any]], Any]
_PAST_THE_TABLE = "is not in [0,"  # In TensorFlow's error for a bad index.


def flat_argument(cut: Sequence[Any], features: Sequence[Any]) -> Any:
    parts = [*cut, *features]
    return parts if len(parts) > 1 else parts[0]


@dataclass(frozen=True, kw_only=True)
class HalfSpec:
    """What is known of a half before any row is read.

    Attributes:
        feed: How columns become a Keras model's inputs. A `TableModel` gets its own from the rows.
        shadow_columns: Our own columns that may shape the partner's gradient.
        outputs, public: A head's outputs by name, and those whose labels the partner has.
        arrange: Makes the model's argument of the cut's tensors and the inputs that come from columns.
        cut_structure: How a head wants the cut, if not as one tensor or a list.
    """

    model: keras.Model | TableModel
    cut: CutSpec
    is_head: bool
    feed: NamedInputs | None = None
    shadow_columns: Sequence[str] = ()
    outputs: Sequence[str] = ("label",)
    public: Sequence[str] = ()
    arrange: Arrange = flat_argument
    cut_structure: Any = None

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

    def cut_in_structure(self, cut: Sequence[Any]) -> Any:
        if self.cut_structure is None:
            return flat_argument(cut, ())
        return keras.tree.pack_sequence_as(self.cut_structure, cut)

    def argument(self, half: Half, cut: Sequence[Any], inputs: Mapping[str, Any]) -> Any:
        """What `half.model` is called on. A partner's half takes no cut."""
        return self.arrange(cut, [inputs[name] for name in half.names])

    def fit(self, spool: Spool, schedule: Schedule, columns: Sequence[str]) -> dict[str, Any]:
        """What `build` needs to know of the training rows, as JSON. It stays with the weights."""
        if not isinstance(self.model, TableModel):
            return {}

        def tables() -> Iterator[Table]:
            return map(spool.features, schedule.training_numbers())

        rows = schedule.training_rows
        if not self.is_head:
            return Encoding.for_partner(tables(), columns, rows).to_dict()
        positives = sum(int(spool.labels(part)[:, 0].sum(dtype=int)) for part in schedule.training_numbers())
        return Encoding.for_head(
            tables, columns, rows, positive_rate=positives / rows, shadow_columns=self.shadow_columns
        ).to_dict()

    def build(self, fitted: Mapping[str, Any], columns: Sequence[str]) -> Half:
        if self.feed:
            return Half(self.model, list(self.feed.tensors), self.feed, self.shadow_columns)
        encoding = Encoding.from_dict(fitted) if fitted else None
        wanted = set(columns), set(self.shadow_columns)
        if encoding is None or (set(encoding.columns), set(encoding.shadow_columns)) != wanted:
            raise InputError(
                f"The last run had other columns than {listing(columns) or 'none'}, or another model. Give "
                "it the same columns and `shadow_inputs`, or leave out `warm_start`."
            )
        return encoding.half(self.model, partners=len(self.cut.tensors))

    def require_usable(self, spool: Spool) -> None:
        """Finds a value that a Keras model cannot take before training starts, and not hours into it."""
        for numbers in spool.ids.chunks() if self.feed and self.feed.tensors else ():
            assert self.feed is not None
            inputs = self.feed.encode(spool.features(numbers))
            by_row = {name: values.reshape(len(numbers), -1) for name, values in inputs.items()}
            extremes = {
                name: np.array([x.min(axis=1).argmin(), x.max(axis=1).argmax()])
                for name, x in by_row.items()
                if x.dtype.kind in "iuf"
            }  # NumPy takes a NaN for both extremes.
            if extremes and (fault := self._fault(inputs, np.concatenate(list(extremes.values())))):
                raise self._unusable(fault, inputs, extremes)

    def _fault(self, inputs: Mapping[str, np.ndarray], rows: np.ndarray) -> str | None:
        features = [tf.constant(values[rows]) for values in inputs.values()]
        cut = [tf.constant(ones) for ones in self.cut.ones(len(rows))] if self.is_head else []
        try:
            with tf.device("CPU"):  # A GPU gives zeros for a bad index.
                outputs = self.model(self.arrange(cut, features), training=False)  # type: ignore[operator]
        except tf.errors.InvalidArgumentError as error:
            return "index" if _PAST_THE_TABLE in error.message else None
        has_gaps = any(x.dtype.is_floating and np.isnan(x).any() for x in features)
        is_finite = all(np.isfinite(np.asarray(y, np.float64)).all() for y in keras.tree.flatten(outputs))
        return "missing" if has_gaps and not is_finite else None

    def _unusable(
        self, fault: str, inputs: Mapping[str, np.ndarray], extremes: Mapping[str, np.ndarray]
    ) -> InputError:
        if fault == "missing":
            names = [name for name in extremes if np.isnan(inputs[name]).any()]
            return InputError(
                f"Values are missing in {listing(names)}, and the model would learn NaN from them. Fill them "
                "in, or let the model replace them."
            )
        names = [name for name, rows in extremes.items() if self._fault(inputs, rows) == fault]
        return InputError(
            f"A value in {listing(names)} lies outside the model's embedding table. Enlarge the table, or "
            "put a Hashing or IntegerLookup layer before it."
        )


def partner_spec(model: Any) -> HalfSpec:
    if isinstance(model, TableModel):
        return HalfSpec(
            model=model, cut=_table_cut(model, 1), is_head=False, arrange=lambda _, own: list(own)
        )
    if isinstance(model, SplitModel):
        cut = CutSpec.of(model.cut_specs, model.cut_specs.values())
        inputs, model = {name: model.declared_inputs()[name] for name in model.partner_inputs}, model.partner
    else:
        graph = _graph_of(model)
        inputs = dict(zip(names_of(graph.input), graph.inputs, strict=True))
        if specs := getattr(model, "cut_specs", None):
            cut = CutSpec.of(specs, specs.values())
        else:
            names = sorted(graph.output) if isinstance(graph.output, Mapping) else [""] * len(graph.outputs)
            cut = CutSpec.of(names, graph.outputs)
    return HalfSpec(
        model=model,
        cut=cut,
        is_head=False,
        feed=NamedInputs(inputs),
        arrange=lambda _, own: _in_structure(model, dict(zip(inputs, own, strict=True))),
    )


def head_spec(
    model: Any, *, partners: int, cut_tensors: int | None, shadow_inputs: Sequence[str], public: Sequence[str]
) -> HalfSpec:
    if isinstance(model, TableModel):
        if public:
            raise InputError("`public` names outputs of your own `model`. The reference model has only one.")
        return HalfSpec(
            model=model, cut=_table_cut(model, partners), is_head=True, shadow_columns=shadow_inputs
        )
    if isinstance(model, SplitModel):
        return _head_of(model)
    graph, specs = _require_logits(_graph_of(model)), getattr(model, "cut_specs", {})
    if isinstance(graph.input, Mapping):
        raise InputError("A head alone must take a list: the cut's tensors, and then your own inputs.")
    count = _checks.count("cut_tensors", (len(specs) or partners) if cut_tensors is None else cut_tensors)
    if count > len(graph.inputs):
        raise InputError(f"The cut has {count} tensors, but the head only {len(graph.inputs)} inputs.")
    crossing, own = graph.inputs[:count], {x.name: x for x in graph.inputs[count:]}
    if unknown := [name for name in shadow_inputs if name not in own]:
        raise InputError(
            f"`shadow_inputs` names {listing(unknown)}, but the head's own inputs are "
            f"{listing(own) or 'none'}."
        )
    names = list(specs) if len(specs) == count else [x.name if partners > 1 else "" for x in crossing]
    outputs = Outputs(graph.output, graph.output_names, public)
    return HalfSpec(
        model=model,
        cut=CutSpec.of(names, crossing),
        is_head=True,
        feed=NamedInputs(own),
        shadow_columns=shadow_inputs,
        outputs=outputs.names,
        public=outputs.public,
    )


def _head_of(model: SplitModel) -> HalfSpec:
    declared, side = model.declared_inputs(), model.label_side()
    own = {name: declared[name] for name in model.own_inputs}
    structure = model.partner(
        _in_structure(model.partner, {name: declared[name] for name in model.partner_inputs})
    )
    if side.graph is not None:
        _require_logits(side.graph)

    def arrange(cut: Sequence[Any], features: Sequence[Any]) -> Any:
        return side.argument(
            keras.tree.pack_sequence_as(structure, cut), dict(zip(own, features, strict=True))
        )

    seen = [x.name for x in getattr(model.guard.shareable_head, "inputs", [])[len(model.cut_specs) :]]
    by_tensor = {x.name: name for name, x in own.items()}
    return HalfSpec(
        model=model.head,
        cut=CutSpec.of(model.cut_specs, model.cut_specs.values()),
        is_head=True,
        feed=NamedInputs(own),
        shadow_columns=[by_tensor.get(name, name) for name in seen],
        outputs=side.outputs.names,
        public=side.outputs.public,
        arrange=arrange,
        cut_structure=structure,
    )


def _table_cut(model: TableModel, partners: int) -> CutSpec:
    return CutSpec((CutTensor("", (model.cut_width,), "float32"),) * partners)


def _graph_of(model: Any) -> keras.Model:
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


def _in_structure(partner: keras.Model, inputs: Mapping[str, Any]) -> Any:
    """`inputs`, which are in the order of its flattened inputs, as a partner's half takes them."""
    if (graph := _compat.graph_of(partner)) is None:
        return inputs["features"] if list(inputs) == ["features"] else dict(inputs)
    return keras.tree.pack_sequence_as(graph.input, list(inputs.values()))


@contextlib.contextmanager
def same_model() -> Iterator[None]:
    """Around a party's `restore`."""
    try:
        yield
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            "The stored weights are those of another model, optimizer, kind of guard or `shadow_inputs`. "
            f"Give the same as before, or leave out `warm_start`. ({error})"
        ) from error


def is_finite(variables: Sequence[keras.Variable]) -> bool:
    floats = (variable for variable in variables if "float" in variable.dtype)
    return all(np.isfinite(np.asarray(variable.numpy(), np.float64)).all() for variable in floats)
