"""An export's inputs and outputs: what the model declares, and where it declares nothing, the examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base._compat import is_optional

_EXAMPLE_ROWS = 256
# A structure of input names as the model takes it, what it declares of each input, and their examples.
_Match = tuple[Any, dict[str, keras.KerasTensor], dict[str, Any]]


@dataclass(frozen=True)
class Inputs:
    """A model's inputs, by their names in the signature."""

    structure: Any  # What the model is called with, holding a name in place of each tensor.
    examples: dict[str, tf.Tensor]  # In the user's own types. Zeros where the user gave none.
    specs: dict[str, tf.TensorSpec]
    not_given: list[str]

    def packed(self, tensors: Mapping[str, tf.Tensor]) -> Any:
        return keras.tree.map_structure(tensors.get, self.structure)


def model_inputs(model: keras.layers.Layer, examples: Any) -> Inputs:
    """A subclassed model may have `declared_inputs()`, which gives a dtype and shape by input name."""
    is_graph = isinstance(model, keras.Function | keras.Sequential) and hasattr(model, "inputs")
    structure, declared, given = (_match_graph if is_graph else _match_subclassed)(model, examples)
    tensors = {name: _example_tensor(name, values) for name, values in given.items()}
    if len(rows := {len(x) for x in tensors.values()}) != 1 or 0 in rows:
        raise ValueError(
            "examples must give each input the same number of rows, and at least one. "
            f"The inputs are {list(declared or given)}."
        )
    count, not_given = rows.pop(), [name for name in declared if name not in tensors]
    for name in not_given:
        sizes = [size or 1 for size in declared[name].shape[1:]]
        tensors[name] = tf.zeros([count, *sizes], declared[name].dtype)
    specs = {name: _spec(name, tensors[name], declared.get(name)) for name in {**declared, **tensors}}
    return Inputs(structure, tensors, specs, not_given)


def _numbered(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


def _joined(path: Sequence[Any]) -> str:
    return "/".join(map(str, path))


def _as_list(examples: Any, count: int) -> list[Any]:
    """The examples of `count` inputs. For a single input, a list of plain values is its rows."""
    is_list = isinstance(examples, list | tuple)
    if not is_list or (count == 1 and not (len(examples) == 1 and hasattr(examples[0], "shape"))):
        return [examples]
    if len(examples) > count:
        raise ValueError(f"examples has {len(examples)} arrays, but the model has {count} inputs.")
    return list(examples)


def _signature_names(names: Sequence[str]) -> list[str]:
    """The name that Keras makes up for an input differs from one process to the next."""
    unnamed = any(name.startswith("keras_tensor") for name in names) or len(set(names)) < len(names)
    return _numbered("input", len(names)) if unnamed else list(names)


def _match_subclassed(model: keras.Model, examples: Any) -> _Match:
    """The examples give the structure, unless they have no names and the model declares its inputs."""
    declared = model.declared_inputs() if hasattr(model, "declared_inputs") else {}
    declared = {name: x for name, x in declared.items() if not keras.tree.is_nested(x)}
    given: dict[str, Any] = {}

    def named(part: Any, *path: str) -> Any:
        if isinstance(part, Mapping):
            return {key: named(x, *path, key) for key, x in part.items()}
        given[_joined(path)] = part
        return _joined(path)

    if isinstance(examples, Mapping):
        return named(examples), {name: x for name, x in declared.items() if name in given}, given
    parts = list(examples) if isinstance(examples, list | tuple) else [examples]
    if not declared:
        structure = tuple(map(named, parts, _numbered("input", len(parts))))
        return structure[0] if len(parts) == 1 else structure, {}, given
    if len(parts) != len(declared):
        raise ValueError(f"Give examples as a dict, with the inputs {list(declared)}.")
    names = dict(zip(declared, map(named, parts, _signature_names(list(declared))), strict=True))
    return names, {names[key]: x for key, x in declared.items()}, given


def _match_graph(model: keras.Model, examples: Any) -> _Match:
    """A Functional or Sequential model gives the structure, and the examples are looked up in it."""
    structure = model.inputs if isinstance(model, keras.Sequential) else model.input
    if isinstance(structure, list | tuple) and len(structure) == 1 and not keras.tree.is_nested(structure[0]):
        structure = structure[0]
    paths, tensors = zip(*keras.tree.flatten_with_path(structure), strict=True)
    has_keys = any(isinstance(step, str) for path in paths for step in path)
    names = [_joined(path) for path in paths] if has_keys else [x.name for x in tensors]
    by_name = dict(examples) if isinstance(examples, Mapping) else {}
    if not has_keys and len(names) == len(by_name) == 1:
        names = list(by_name)
    elif not has_keys and not by_name.keys() & set(names):
        names = _signature_names(names)

    nested = {path[0] for path in paths if len(path) > 1}
    if by_name or nested:
        given = {name: _at(examples, path) for name, path in zip(names, paths, strict=True) if path}
        given |= {name: values for name, values in by_name.items() if name not in nested}
    else:
        given = dict(zip(names, _as_list(examples, len(names)), strict=False))
    given = {name: values for name, values in given.items() if values is not None}

    declared = {key: x for key, x in zip(names, tensors, strict=True) if key in given or not is_optional(x)}
    return keras.tree.lists_to_tuples(keras.tree.pack_sequence_as(structure, names)), declared, given


def _at(examples: Any, path: Sequence[Any]) -> Any:
    try:
        for step in path:
            examples = examples[step]
    except (LookupError, TypeError):
        return None
    return examples


def _not_dense(name: str) -> ValueError:
    return ValueError(
        f"The input {name!r} is ragged or sparse, and a request holds only dense tensors. Pad its rows to "
        "one length, and declare it as keras.Input([None])."
    )


def _example_tensor(name: str, values: Any) -> tf.Tensor:
    if isinstance(values, tf.RaggedTensor | tf.SparseTensor) or hasattr(values, "toarray"):
        raise _not_dense(name)
    try:
        array = np.asarray(values[:_EXAMPLE_ROWS])
    except (TypeError, IndexError, tf.errors.OpError):
        raise ValueError(f"The examples of {name!r} must be an array with a row for each.") from None
    except ValueError:
        raise _not_dense(name) from None
    try:
        return tf.constant(array.tolist() if array.dtype == object else array)
    except (TypeError, ValueError):  # TensorFlow's own message would print the values.
        raise ValueError(f"The examples of {name!r} must be all numbers or all text, of one shape.") from None


def _spec(name: str, example: tf.Tensor, declared: keras.KerasTensor | None) -> tf.TensorSpec:
    sizes = list(example.shape[1:])
    if declared is None:
        return tf.TensorSpec([None, *sizes], example.dtype)
    if getattr(declared, "ragged", False) or getattr(declared, "sparse", False):
        raise _not_dense(name)
    # Keras adds or drops a last axis of length 1, so the examples decide whether requests have it.
    for axis, size in enumerate(tuple(declared.shape)[1 : 1 + len(sizes)]):
        if size is None:
            sizes[axis] = None
    return tf.TensorSpec([None, *sizes], tf.string if example.dtype == tf.string else declared.dtype)


def named_outputs(model: keras.layers.Layer, outputs: Any) -> dict[str, Any]:
    """A dict's keys name its outputs. Others are numbered, and if several, also have their layers' names.

    A single output gets no second name, since with two TF Serving's REST reply has another form.
    """
    paths, tensors = zip(*keras.tree.flatten_with_path(outputs), strict=True)
    if any(isinstance(x, tf.RaggedTensor | tf.SparseTensor) for x in tensors):
        raise ValueError("An output is ragged or sparse, and a reply holds only dense tensors. Pad it.")
    if isinstance(outputs, Mapping):
        return dict(zip(map(_joined, paths), tensors, strict=True))
    numbered = dict(zip(_numbered("output", len(tensors)), tensors, strict=True))
    names = list(getattr(model, "output_names", None) or ())
    cut = {} if hasattr(model, "partner") else getattr(model, "cut_specs", {})
    inputs = getattr(model, "inputs", None) if cut else ()
    if inputs and len(cut) == len(tensors) and not any(x.name in cut for x in inputs):
        names = list(cut)  # A partner's half: its outputs are named as the head's inputs.
    if len(tensors) == 1 or len(names) != len(tensors):
        return numbered
    return {name: x for name, x in zip(names, tensors, strict=True) if names.count(name) == 1} | numbered
