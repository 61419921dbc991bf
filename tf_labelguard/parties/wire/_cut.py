"""The tensors that cross between the parties, and their form on the wire."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf_labelguard.parties.wire import _protocol
from tf_labelguard.parties.wire._protocol import Message
from tf_labelguard.split._cut_checks import checked_matrix

_SERVED_NAME = "partner_embedding"


@dataclass(frozen=True)
class CutTensor:
    name: str  # Empty if this side does not name it.
    shape: tuple[int | None, ...]  # Without the batch.
    dtype: str

    @property
    def is_mask(self) -> bool:
        return self.dtype == "bool"

    @property
    def is_named(self) -> bool:
        """A `SplitModel` of two plain halves makes up the names "cut" and "cut_0", which bind nobody."""
        return not re.fullmatch(r"(cut(_[0-9]+)?)?", self.name)

    def fits(self, other: "CutTensor") -> bool:
        same_name = self.name == other.name or not (self.is_named and other.is_named)
        return same_name and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __str__(self) -> str:
        return f"{self.name if self.is_named else ''} {self.dtype}{[None, *self.shape]}".strip()


@dataclass(frozen=True)
class CutSpec:
    """The whole cut, or one partner's part of it."""

    tensors: tuple[CutTensor, ...]

    @classmethod
    def of(cls, names: Iterable[str], specs: Iterable[Any]) -> "CutSpec":
        """`specs` are Keras tensors or `tf.TensorSpec`s."""
        tensors = tuple(
            CutTensor(name, tuple(spec.shape[1:]), _crossing_type(getattr(spec.dtype, "name", spec.dtype)))
            for name, spec in zip(names, specs, strict=True)
        )
        for tensor in tensors:
            if "float" not in tensor.dtype and not tensor.is_mask:
                raise ValueError(f"The cut holds {tensor}, but only floats and masks can cross. Cast it.")
        return cls(tensors)

    @classmethod
    def from_messages(cls, messages: Iterable[Message]) -> "CutSpec":
        return cls(
            tuple(
                CutTensor(each.name, tuple(None if size < 0 else size for size in each.shape), each.dtype)
                for each in messages
            )
        )

    def messages(self) -> list[Message]:
        return [
            _protocol.CutTensor(
                name=each.name, shape=[-1 if size is None else size for size in each.shape], dtype=each.dtype
            )
            for each in self.tensors
        ]

    def part(self, places: Iterable[int]) -> "CutSpec":
        return CutSpec(tuple(self.tensors[place] for place in places))

    def __str__(self) -> str:
        return ", ".join(map(str, self.tensors))

    @property
    def served_names(self) -> list[str]:
        """The inputs of the head's export, and so the outputs of the partners'."""
        if len(self.tensors) == 1:
            return [_SERVED_NAME]
        return [f"{_SERVED_NAME}_{index}" for index in range(len(self.tensors))]

    def most_bytes(self, rows: int) -> int:
        if any(None in tensor.shape for tensor in self.tensors):
            return _protocol.MOST_BYTES
        return 4 * rows * sum(math.prod(shape) for shape in self._shapes(rows=1, free_sizes=[]))

    def ones(self, rows: int) -> list[np.ndarray]:
        """A stand-in for a partner's batch."""
        shapes = [[rows, *(size or 2 for size in tensor.shape)] for tensor in self.tensors]
        return [
            np.ones(shape, bool if tensor.is_mask else np.float32)
            for shape, tensor in zip(shapes, self.tensors, strict=True)
        ]

    def pack(self, arrays: Sequence[np.ndarray], matrix: Message) -> None:
        pack_rows(arrays, matrix)
        for array, tensor in zip(arrays, self.tensors, strict=True):
            sizes = zip(array.shape[1:], tensor.shape, strict=True)
            matrix.free_sizes.extend(size for size, declared in sizes if declared is None)

    def unpack(self, matrix: Message, rows: int) -> list[np.ndarray]:
        arrays = unpack_rows("embedding", matrix, self._shapes(rows, matrix.free_sizes))
        return [
            array != 0 if tensor.is_mask else array
            for array, tensor in zip(arrays, self.tensors, strict=True)
        ]

    def unpack_gradient(self, matrix: Message, sent: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        """The gradient of each array in `sent`, and None for a mask."""
        shapes = [x.shape for x, tensor in zip(sent, self.tensors, strict=True) if not tensor.is_mask]
        gradients = iter(unpack_rows("gradient", matrix, shapes))
        return [None if tensor.is_mask else next(gradients) for tensor in self.tensors]

    def _shapes(self, rows: int, free_sizes: Sequence[int]) -> list[tuple[int, ...]]:
        needed = sum(tensor.shape.count(None) for tensor in self.tensors)
        if len(free_sizes) != needed or 0 in free_sizes:
            raise _protocol.Malformed(f"The embedding must state {needed} free sizes, each above 0.")
        sizes = iter(free_sizes)
        return [(rows, *(size or next(sizes) for size in tensor.shape)) for tensor in self.tensors]


def _crossing_type(dtype: str) -> str:
    """Mixed precision is each side's own affair."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def pack_rows(arrays: Sequence[np.ndarray | None], matrix: Message) -> None:
    """Fills an `Embedding` or a `Gradient` in place, which saves a copy."""
    parts = [array.reshape(len(array), -1) for array in arrays if array is not None]
    joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1, dtype="<f4")
    matrix.rows, matrix.width = joined.shape
    matrix.values = joined.astype("<f4", copy=False).tobytes()


def unpack_rows(name: str, matrix: Message, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    widths = [math.prod(shape[1:]) for shape in shapes]
    rows, width, values = shapes[0][0], sum(widths), matrix.values
    if (matrix.rows, matrix.width) != (rows, width) or len(values) != 4 * rows * width:
        raise _protocol.Malformed(f"The {name} must be {rows} by {width} float32 values.")
    try:
        joined = checked_matrix(name, np.frombuffer(values, "<f4").reshape(rows, width), (rows, width))
    except ValueError as error:
        raise _protocol.Malformed(str(error)) from None
    parts = np.split(joined, np.cumsum(widths[:-1], dtype=int), axis=1)
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
