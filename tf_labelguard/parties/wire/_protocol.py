"""The messages of party.proto. Its compiled descriptor, unlike generated code, suits any protobuf version."""

from importlib import resources
from typing import Any, TypeAlias

import grpc
from google.protobuf import descriptor_pb2, message_factory

from tf_labelguard._base._errors import InputError

VERSION = 3
SERVICE = "labelguard.party.Split"
OVERHEAD_BYTES = 4096
MOST_BYTES = 2**29
MATCHES = ("exact", "intersect", "partner")
LEAST_ROWS = 100
OTHER_VERSION = "This party speaks protocol"  # How that refusal begins, in every release.

Message: TypeAlias = Any  # The classes are made at run time, so no checker knows their fields.
_FILES = descriptor_pb2.FileDescriptorSet.FromString(
    (resources.files(__package__) / "party.binpb").read_bytes()
)
_CLASSES = {name.rpartition(".")[2]: each for name, each in message_factory.GetMessages(_FILES.file).items()}
Greeting, Plan = _CLASSES["Greeting"], _CLASSES["Plan"]
Chunk, ChunkReply = _CLASSES["Chunk"], _CLASSES["ChunkReply"]
StepRequest, Embedding, Gradient = _CLASSES["StepRequest"], _CLASSES["Embedding"], _CLASSES["Gradient"]
FinishRequest, Receipt = _CLASSES["FinishRequest"], _CLASSES["Receipt"]
METHODS = {  # The request and the reply of each.
    "Hello": (Greeting, Plan),
    "Match": (Chunk, ChunkReply),
    "Group": (Chunk, ChunkReply),
    "Step": (StepRequest, Gradient),
    "Finish": (FinishRequest, Receipt),
}


class Refusal(InputError):
    """Its message goes to the partner, so it must not depend on any label."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class Malformed(Refusal):
    code = grpc.StatusCode.INVALID_ARGUMENT


class Stranger(Refusal):
    code = grpc.StatusCode.PERMISSION_DENIED


class Disagreement(Refusal):
    """The parties' rows or settings do not fit together, so waiting will not help."""


class RunFailed(Refusal):
    """The run is over for good, and no side publishes it."""


class GreetAgain(Refusal):
    """The active party restarted while matching or taking tokens, so the partner begins that again."""

    code = grpc.StatusCode.ABORTED


class Stopping(Refusal):
    """The active party may be started again, so the partner waits."""

    code = grpc.StatusCode.UNAVAILABLE
