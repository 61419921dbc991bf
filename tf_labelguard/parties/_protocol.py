"""The messages of party.proto. Its compiled descriptor, unlike generated code, suits any protobuf version."""

from importlib import resources
from typing import Any

import grpc
import numpy as np
from google.protobuf import descriptor_pb2, message_factory

from tf_labelguard.parties._checks import checked_matrix

VERSION = 1
SERVICE = "labelguard.party.Split"
OVERHEAD_BYTES = 4096

_FILES = descriptor_pb2.FileDescriptorSet.FromString(
    (resources.files(__package__) / "party.binpb").read_bytes()
)
_MESSAGES: dict[str, Any] = message_factory.GetMessages(_FILES.file)
HelloRequest, Plan, Matrix, Step, Receipt = (
    _MESSAGES[f"labelguard.party.{name}"] for name in ("HelloRequest", "Plan", "Matrix", "Step", "Receipt")
)


class Refusal(Exception):
    """Its message goes to the partner, so it must not depend on any label."""

    def __init__(self, message: str, code: grpc.StatusCode = grpc.StatusCode.FAILED_PRECONDITION) -> None:
        super().__init__(message)
        self.code = code


def pack(values: np.ndarray) -> Any:
    return Matrix(rows=len(values), width=values.shape[1], values=values.astype("<f4", copy=False).tobytes())


def unpack(name: str, matrix: Any, shape: tuple[int, int]) -> np.ndarray:
    values = matrix.values
    try:
        if (matrix.rows, matrix.width) != shape or len(values) != 4 * shape[0] * shape[1]:
            raise ValueError(f"The {name} must be {shape[0]} by {shape[1]} float32 values.")
        return checked_matrix(name, np.frombuffer(values, "<f4").reshape(shape), shape)
    except ValueError as error:
        raise Refusal(str(error), grpc.StatusCode.INVALID_ARGUMENT) from None
