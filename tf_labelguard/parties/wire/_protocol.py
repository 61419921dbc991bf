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
_DESCRIPTOR = (resources.files(__package__) / "party.binpb").read_bytes()
(_FILE,) = descriptor_pb2.FileDescriptorSet.FromString(_DESCRIPTOR).file
_BY_FULL_NAME = message_factory.GetMessages([_FILE])
METHODS = {  # The request and the reply of each.
    method.name: (_BY_FULL_NAME[method.input_type[1:]], _BY_FULL_NAME[method.output_type[1:]])
    for method in _FILE.service[0].method
}
Greeting, Plan = METHODS["Hello"]
Chunk, ChunkReply = METHODS["Match"]
StepRequest, Gradient = METHODS["Step"]
FinishRequest, Receipt = METHODS["Finish"]
Embedding = _BY_FULL_NAME["labelguard.party.Embedding"]


class Refusal(InputError):
    """Its message goes to the partner, so it must not depend on any label."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class Malformed(Refusal):
    code = grpc.StatusCode.INVALID_ARGUMENT


class Stranger(Refusal):
    code = grpc.StatusCode.PERMISSION_DENIED


class Disagreement(Refusal):
    """The parties' rows or settings do not fit together, so waiting will not help."""


class GreetAgain(Refusal):
    """The active party restarted while matching or taking tokens, so the partner begins that again."""

    code = grpc.StatusCode.ABORTED


class Stopping(Refusal):
    """The active party may be started again, so the partner waits."""

    code = grpc.StatusCode.UNAVAILABLE
