"""The tensors that cross between the parties, and their form on the wire."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.parties.wire._protocol import MOST_BYTES, Malformed, Message
from tf_labelguard.split._cut_checks import checked_matrix

_SERVED_NAME = "partner_embedding"


class CutTensor(NamedTuple):
    """One tensor of the cut, with the fields of the message of this name."""

    name: str  # Empty if this side does not name it.
    shape: tuple[int, ...]  # Without the batch. -1 is a size that may change from step to step.
    dtype: str

    @property
    def is_mask(self) -> bool:
        return self.dtype == "bool"

    @property
    def is_named(self) -> bool:
        """A `SplitModel` of two plain halves makes up the names "cut" and "cut_0", which bind nobody."""
        return not re.fullmatch(r"(cut(_[0-9]+)?)?", self.name)

    @property
    def batch_shape(self) -> list[int | None]:
        return [None, *(None if size < 0 else size for size in self.shape)]

    def fits(self, other: "CutTensor") -> bool:
        same_name = self.name == other.name or not (self.is_named and other.is_named)
        return same_name and (self.shape, self.dtype) == (other.shape, other.dtype)

    def __str__(self) -> str:
        return f"{self.name if self.is_named else ''} {self.dtype}{self.batch_shape}".strip()


class Cut(tuple[CutTensor, ...]):
    """The whole cut, or one partner's part of it."""

    @classmethod
    def of(cls, named: Iterable[tuple[str, keras.KerasTensor | tf.TensorSpec]]) -> "Cut":
        """Half-precision floats cross as float32, since mixed precision is each side's own affair."""
        tensors = []
        for name, spec in named:
            dtype, shape = tf.as_dtype(spec.dtype).name, tuple(size or -1 for size in spec.shape[1:])
            tensor = CutTensor(name, shape, "float32" if dtype in ("float16", "bfloat16") else dtype)
            if "float" not in dtype and not tensor.is_mask:
                raise ValueError(f"The cut holds {tensor}, but only floats and masks can cross. Cast it.")
            tensors.append(tensor)
        return cls(tensors)

    def part(self, places: Iterable[int]) -> "Cut":
        return Cut(self[place] for place in places)

    def __str__(self) -> str:
        return ", ".join(map(str, self))

    @property
    def served_names(self) -> list[str]:
        """The inputs of the head's export, and so the outputs of the partners'."""
        return [f"{_SERVED_NAME}_{place}" for place in range(len(self))] if len(self) > 1 else [_SERVED_NAME]

    def most_bytes(self, rows: int) -> int:
        if any(-1 in tensor.shape for tensor in self):
            return MOST_BYTES
        return 4 * rows * sum(math.prod(tensor.shape) for tensor in self)

    def ones(self, rows: int) -> list[np.ndarray]:
        """A stand-in for a partner's batch."""
        shapes = ([rows, *(size or 2 for size in tensor.batch_shape[1:])] for tensor in self)
        return self._typed(np.ones(shape, np.float32) for shape in shapes)

    def pack(self, arrays: Sequence[np.ndarray], embedding: Message) -> None:
        pack_rows(arrays, embedding)
        for array, tensor in zip(arrays, self, strict=True):
            sizes = zip(array.shape[1:], tensor.shape, strict=True)
            embedding.free_sizes.extend(size for size, declared in sizes if declared < 0)

    def unpack(self, embedding: Message, rows: int) -> list[np.ndarray]:
        needed, free = sum(tensor.shape.count(-1) for tensor in self), iter(embedding.free_sizes)
        if len(embedding.free_sizes) != needed or 0 in embedding.free_sizes:
            raise Malformed(f"The embedding must state {needed} free sizes, each above 0.")
        shapes = [(rows, *(next(free) if size < 0 else size for size in tensor.shape)) for tensor in self]
        return self._typed(_unpack_rows("embedding", embedding, shapes))

    def unpack_gradient(self, reply: Message, sent: Sequence[np.ndarray]) -> list[np.ndarray | None]:
        """The gradient of each array in `sent`, and None for a mask."""
        shapes = [array.shape for array, tensor in zip(sent, self, strict=True) if not tensor.is_mask]
        gradients = iter(_unpack_rows("active party's gradient", reply, shapes))
        return [None if tensor.is_mask else next(gradients) for tensor in self]

    def _typed(self, floats: Iterable[np.ndarray]) -> list[np.ndarray]:
        return [array != 0 if tensor.is_mask else array for array, tensor in zip(floats, self, strict=True)]


def pack_rows(arrays: Sequence[np.ndarray], matrix: Message) -> None:
    """Fills an `Embedding` or a `Gradient` in place, which saves a copy."""
    parts = [array.reshape(len(array), -1) for array in arrays]
    joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1, dtype="<f4")
    matrix.rows, matrix.width = joined.shape
    matrix.values = joined.astype("<f4", copy=False).tobytes()


def _unpack_rows(name: str, matrix: Message, shapes: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
    widths = [math.prod(shape[1:]) for shape in shapes]
    rows, width, values = shapes[0][0], sum(widths), matrix.values
    if (matrix.rows, matrix.width) != (rows, width) or len(values) != 4 * rows * width:
        raise Malformed(f"The {name} must be {rows} by {width} float32 values.")
    try:
        joined = checked_matrix(name, np.frombuffer(values, "<f4").reshape(rows, width), (rows, width))
    except ValueError as error:
        raise Malformed(str(error)) from None
    parts = np.split(joined, np.cumsum(widths[:-1], dtype=int), axis=1)
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
