"""Whether stock TF Serving can run a SavedModel's graph, and which ops stay on the host."""

import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_labelguard._base import _compat

_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_kernels = functools.cache(_compat.kernels_of)


def _nodes(graph: Any) -> Iterator[Any]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def _needs_gpu(op: str) -> bool:
    devices = {kernel.device_type for kernel in _kernels(op)}
    return op.startswith("Cudnn") or ("GPU" in devices and not devices & {"CPU", "DEFAULT"})


def require_stock(graph: Any) -> None:
    """`graph` is a GraphDef."""
    for node in _nodes(graph):
        if node.op in _PYTHON_OPS or not hasattr(tf.raw_ops, node.op):
            raise ValueError(
                f"The model uses the op {node.op}, which TF Serving does not have. Replace that layer by "
                "stock TensorFlow ops. Nothing was published."
            )
        if _needs_gpu(node.op):
            raise ValueError(
                f"The model uses the op {node.op}, which runs only on a GPU, and an export must also run on "
                "a CPU. Replace that layer. Nothing was published."
            )
        if "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b:
            raise ValueError(
                "The model calls a function with jit_compile=True, and TF Serving runs without XLA. "
                "Remove that setting from the layer. Nothing was published."
            )


def _runs_on_gpu(node: Any) -> bool:
    def fits(constraint: Any) -> bool:
        return constraint.name not in node.attr or node.attr[constraint.name].type in (
            *constraint.allowed_values.list.type,
            0,  # A list of types.
        )

    offered = _kernels(node.op)
    return any(k.device_type in ("GPU", "DEFAULT") and all(map(fits, k.constraint)) for k in offered)


def host_ops(graph: Any) -> list[str] | None:
    """The ops with no GPU kernel for their types. None if this TensorFlow was built without GPU kernels."""
    if not tf.test.is_built_with_gpu_support():
        return None
    return sorted({_describe(node) for node in _nodes(graph) if not _runs_on_gpu(node)})


def _describe(node: Any) -> str:
    """With the type that keeps it on the host, which is text if it reads any."""
    arguments = tf.compat.v1.get_default_graph().op_def_for_type(node.op).input_arg
    read = [node.attr[x.type_attr].type if x.type_attr in node.attr else x.type for x in arguments]
    if tf.string.as_datatype_enum in read:
        return f"{node.op}(string)"
    types = [node.attr[name].type for name in ("T", "dtype") if name in node.attr and node.attr[name].type]
    return f"{node.op}({tf.as_dtype(types[0]).name})" if types else str(node.op)


def read_inputs(function: Any) -> set[str]:
    """The names in a concrete function's one dict of inputs on which an output or an assertion depends."""
    graph = function.graph
    pending, reached = [*(x.op for x in graph.outputs), *graph.control_outputs], set()
    while pending:
        if (operation := pending.pop()) not in reached:
            reached.add(operation)
            pending += [*(x.op for x in operation.inputs), *operation.control_inputs]
    (specs,), _ = function.structured_input_signature
    return {name for name, x in zip(sorted(specs), graph.inputs, strict=False) if x.op in reached}
