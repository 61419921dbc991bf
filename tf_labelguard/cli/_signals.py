"""Ctrl-C and SIGTERM unwind a command, so that its drafts and temporary copies are removed."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from types import FrameType

REPEAT_SECONDS = 0.5


class Stopped(BaseException):
    """Not a KeyboardInterrupt, which some libraries catch and carry on from."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


@contextlib.contextmanager
def stop_on_signals() -> Iterator[None]:
    """After a signal the block raises `Stopped`, whatever a library has turned that into on the way.

    A destructor or a bare `except` drops the exception, so a timer raises it again until the block ends.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []

    def stop(number: int, _: FrameType | None) -> None:
        received.append(number)
        sys.unraisablehook = lambda _: None  # Half-built objects fail in their destructors.
        before.setdefault(signal.SIGALRM, signal.signal(signal.SIGALRM, stop_again))
        signal.setitimer(signal.ITIMER_REAL, REPEAT_SECONDS, REPEAT_SECONDS)
        raise Stopped(number)

    def stop_again(*_: object) -> None:
        if sys.exc_info()[1] is None:  # Otherwise it is cleaning up.
            raise Stopped(received[0])

    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        for number in [number for number, handler in before.items() if handler is not signal.SIG_IGN]:
            signal.signal(number, stop)
        yield
    finally:
        if received:
            signal.setitimer(signal.ITIMER_REAL, 0)
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            raise Stopped(received[0]) from None
