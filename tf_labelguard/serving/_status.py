"""The error of a refused request, and TF Serving's HTTP status for each of its codes."""

import grpc

Code = grpc.StatusCode
# Of several codes with one status, a client reports the first. Every other code is sent as 500.
HTTP_STATUS = {
    Code.INVALID_ARGUMENT: 400,
    Code.FAILED_PRECONDITION: 400,
    Code.OUT_OF_RANGE: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.ABORTED: 409,
    Code.ALREADY_EXISTS: 409,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.CANCELLED: 499,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}
_FROM_PROXIES = {408: Code.DEADLINE_EXCEEDED, 413: Code.RESOURCE_EXHAUSTED, 502: Code.UNAVAILABLE}
CODE_OF_STATUS = {status: code for code, status in reversed(HTTP_STATUS.items())} | _FROM_PROXIES


class ServingError(RuntimeError):
    """A refused or failed request. `code` is its `grpc.StatusCode`, over REST too."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def invalid(message: str) -> ServingError:
    return ServingError(Code.INVALID_ARGUMENT, message)


def too_large(message: str) -> ServingError:
    return ServingError(Code.RESOURCE_EXHAUSTED, message)
