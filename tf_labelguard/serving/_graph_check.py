"""Whether stock TF Serving can run a SavedModel's graph, and which ops stay on the host."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import kernels  # No public function lists kernels.

_PYTHON_OPS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")


def _nodes(graph: Any) -> Iterator[Any]:
    yield from graph.node
    for function in graph.library.function:
        yield from function.node_def


def require_stock(graph: Any) -> None:
    """`graph` is a GraphDef."""
    for node in _nodes(graph):
        if node.op in _PYTHON_OPS or not hasattr(tf.raw_ops, node.op):
            raise ValueError(
                f"The model uses the op {node.op}, which TF Serving does not have. Replace that layer by "
                "stock TensorFlow ops. Nothing was published."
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

    offered = kernels.get_registered_kernels_for_op(node.op).kernel
    return any(k.device_type in ("GPU", "DEFAULT") and all(map(fits, k.constraint)) for k in offered)


def host_ops(graph: Any) -> list[str] | None:
    """The ops with no GPU kernel for their types. None if this TensorFlow was built without GPU kernels."""
    if not tf.test.is_built_with_gpu_support():
        return None
    return sorted({_describe(node) for node in _nodes(graph) if not _runs_on_gpu(node)})


def _describe(node: Any) -> str:
    types = [tf.as_dtype(node.attr[name].type).name for name in ("T", "dtype") if name in node.attr]
    return f"{node.op}({types[0]})" if types else str(node.op)
