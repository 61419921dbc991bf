"""Ctrl-C and SIGTERM unwind a command, so that its drafts and temporary copies are removed."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any


class Stopped(BaseException):
    """Not a KeyboardInterrupt, which some libraries catch and carry on from."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


@contextlib.contextmanager
def stop_on_signals() -> Iterator[None]:
    """After a signal the block raises `Stopped`, whatever a library has turned that into on the way."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[signal.Signals] = []

    def stop(number: int, _: Any) -> None:
        received.append(signal.Signals(number))
        raise Stopped(number)

    def retry(unraisable: Any) -> None:
        """Python drops an exception that is raised inside a destructor."""
        if isinstance(unraisable.exc_value, Stopped):
            threading.Timer(0.02, signal.pthread_kill, [threading.main_thread().ident, received[0]]).start()
        elif not received:
            report(unraisable)

    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) is not signal.SIG_IGN]
    report, sys.unraisablehook = sys.unraisablehook, retry
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:  # The hook stays, since half-built objects fail in their destructors.
            raise Stopped(received[0]) from None
        sys.unraisablehook = report
