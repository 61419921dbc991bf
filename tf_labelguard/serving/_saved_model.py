"""From a traced function to a SavedModel that stock TF Serving can run."""

import functools
import keyword
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import keras
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tf_labelguard._base import _compat
from tf_labelguard.serving._protocol import SEED_INPUT, SEED_SPEC, SIGNATURE, parse_seeds

_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_kernels = functools.cache(_compat.kernels_of)
Tensors = Mapping[str, tf.Tensor]


class Traced:
    """A function of one dict of tensors, whose `specs` may have any names."""

    def __init__(self, function: Callable[[Tensors], Tensors], specs: Mapping[str, tf.TensorSpec]) -> None:
        self.specs, self._node_names = specs, _node_names(specs)
        named = {name: tf.TensorSpec.from_spec(spec, self._node_names[name]) for name, spec in specs.items()}
        self.function = tf.function(function, autograph=False).get_concrete_function(named)

    def read_inputs(self) -> set[str]:
        """The inputs on which an output or an assertion depends."""
        graph = self.function.graph
        pending, reached = [*(x.op for x in graph.outputs), *graph.control_outputs], set()
        while pending:
            if (operation := pending.pop()) not in reached:
                reached.add(operation)
                pending += [*(x.op for x in operation.inputs), *operation.control_inputs]
        return {name for name, x in zip(sorted(self.specs), graph.inputs, strict=False) if x.op in reached}

    def save(self, model: keras.layers.Layer, path: Path, aliases: Sequence[str]) -> None:
        """Tracks only what it reads of `model`, so no adversary, shadow head or accountant is written.

        `aliases` are further names of the default signature.
        """
        serve, root = self.function, tf.Module()
        order = {id(variable.value): index for index, variable in enumerate(model.variables)}
        root.weights = sorted(serve.variables, key=lambda variable: order.get(id(variable), len(order)))
        parts = tf.train.TrackableView(model).descendants()
        tables = [part for part in parts if isinstance(part, tf.saved_model.experimental.TrackableResource)]
        root.tables = [
            part for part in tables if any(part.resource_handle is x for x in serve.captured_inputs)
        ]
        signatures = {SIGNATURE: serve}
        if self.specs.get(SEED_INPUT) == SEED_SPEC:  # JavaScript rounds a JSON number to 53 bits.
            specs = {**self.specs, SEED_INPUT: tf.TensorSpec([None], tf.string)}
            from_text = Traced(lambda x: serve({**x, SEED_INPUT: parse_seeds(x[SEED_INPUT])}), specs)
            signatures["text_seeds"] = from_text.function
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(root, os.fspath(path), signatures=signatures, options=options)
        if aliases or any(name != node for name, node in self._node_names.items()):
            self._rename(path, list(signatures), aliases)

    def _rename(self, path: Path, signatures: Sequence[str], aliases: Sequence[str]) -> None:
        """Gives the inputs their own names back, and adds the aliases."""
        saved = SavedModel.FromString((path / "saved_model.pb").read_bytes())
        definitions = saved.meta_graphs[0].signature_def
        for inputs in (definitions[signature].inputs for signature in signatures):
            tensors = {name: inputs[node].SerializeToString() for name, node in self._node_names.items()}
            inputs.clear()
            for name, tensor in tensors.items():
                inputs[name].ParseFromString(tensor)
        for alias in aliases:
            definitions[alias].ParseFromString(definitions[SIGNATURE].SerializeToString())
        (path / "saved_model.pb").write_bytes(saved.SerializeToString())
        (path / "fingerprint.pb").unlink(missing_ok=True)  # It is optional, and describes the old bytes.


def _node_names(names: Iterable[str]) -> dict[str, str]:
    """A graph node cannot be called "Home town", nor differ from another only in punctuation."""
    nodes, taken = {}, {"self"}  # A signature is called from Python with keywords.
    for index, name in enumerate(names):
        plain = re.sub(r"\W", "_", name, flags=re.ASCII)
        usable = re.fullmatch(r"[A-Za-z][\w.-]*", name, re.ASCII) and plain.lower() not in taken
        nodes[name] = name if usable and not keyword.iskeyword(name) else f"input{index}_{plain}"
        taken |= {plain.lower(), nodes[name].lower()}
    return nodes


def _nodes(graph: GraphDef) -> Iterator[NodeDef]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def require_stock(graph: GraphDef) -> None:
    """Refuses a graph that TF Serving cannot run on every machine."""
    for node in _nodes(graph):
        devices = {kernel.device_type for kernel in _kernels(node.op)}
        if node.op in _PYTHON_OPS or not hasattr(tf.raw_ops, node.op):
            fault = "TF Serving does not have. Replace that layer by stock TensorFlow ops"
        elif node.op.startswith("Cudnn") or ("GPU" in devices and not devices & {"CPU", "DEFAULT"}):
            fault = "runs only on a GPU, and an export must also run on a CPU. Replace that layer"
        elif "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
            fault = "has jit_compile=True, and TF Serving runs without XLA. Remove that from the layer"
        else:
            continue
        raise ValueError(f"The model uses the op {node.op}, which {fault}. Nothing was published.")


def host_ops(graph: GraphDef) -> list[str] | None:
    """The ops with no GPU kernel for their types. None if this TensorFlow was built without GPU kernels."""
    if not tf.test.is_built_with_gpu_support():
        return None
    return sorted({_with_type(node) for node in _nodes(graph) if not _runs_on_gpu(node)})


def _runs_on_gpu(node: NodeDef) -> bool:
    types = {name: value.type for name, value in node.attr.items() if value.type}
    return any(
        all(types[x.name] in x.allowed_values.list.type for x in kernel.constraint if x.name in types)
        for kernel in _kernels(node.op)
        if kernel.device_type in ("GPU", "DEFAULT")
    )


def _with_type(node: NodeDef) -> str:
    """The op's name and the type that keeps it on the host, which is text if it reads any."""
    arguments = tf.compat.v1.get_default_graph().op_def_for_type(node.op).input_arg
    read = [node.attr[x.type_attr].type if x.type_attr in node.attr else x.type for x in arguments]
    if tf.string.as_datatype_enum in read:
        return f"{node.op}(string)"
    types = [node.attr[name].type for name in ("T", "dtype") if name in node.attr and node.attr[name].type]
    return f"{node.op}({tf.as_dtype(types[0]).name})" if types else str(node.op)
