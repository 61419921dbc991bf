"""The messages of party.proto. Its compiled descriptor, unlike generated code, suits any protobuf version."""

from importlib import resources
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory

VERSION = 2
SERVICE = "labelguard.party.Split"
OVERHEAD_BYTES = 4096
MOST_BYTES = 2**29
MATCHES = ("exact", "intersect", "partner")
LEAST_ROWS = 100

_FILES = descriptor_pb2.FileDescriptorSet.FromString(
    (resources.files(__package__) / "party.binpb").read_bytes()
)
_MESSAGES: dict[str, Any] = {
    name.rpartition(".")[2]: message for name, message in message_factory.GetMessages(_FILES.file).items()
}
HelloRequest, CutTensor, Plan = _MESSAGES["HelloRequest"], _MESSAGES["CutTensor"], _MESSAGES["Plan"]
MatchRequest, MatchReply = _MESSAGES["MatchRequest"], _MESSAGES["MatchReply"]
Matrix, Step, Receipt = _MESSAGES["Matrix"], _MESSAGES["Step"], _MESSAGES["Receipt"]


class Refusal(Exception):
    """Its message goes to the partner, so it must not depend on any label."""

    code = grpc.StatusCode.FAILED_PRECONDITION


class Malformed(Refusal):
    code = grpc.StatusCode.INVALID_ARGUMENT


class Disagreement(Refusal):
    """The parties' rows or settings do not fit together, so waiting will not help."""


class MatchingLost(Refusal):
    """The active party restarted while matching or taking tokens. The passive party begins that again."""

    code = grpc.StatusCode.ABORTED


def speaks_only(version: int) -> str:
    """How a refusal of another protocol begins, in every release."""
    return f"This party speaks protocol {version},"


def require_version(request: Any, version: int) -> None:
    if request.protocol != version:
        raise Refusal(f"{speaks_only(version)} not {request.protocol}. Use one release.")
