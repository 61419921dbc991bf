"""Ctrl-C and SIGTERM unwind a command, so that its drafts and temporary copies are removed."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

REPEAT_SECONDS = 0.5
_REPEAT = signal.SIGURG  # Ignored by default, so one that arrives late does no harm.


class Stopped(BaseException):
    """Not a KeyboardInterrupt, which some libraries catch and carry on from."""

    def __init__(self, number: int) -> None:
        self.exit_code = 128 + number


@contextlib.contextmanager
def stop_on_signals() -> Iterator[None]:
    """After a signal the block raises `Stopped`, whatever a library has turned that into on the way.

    A destructor or a bare `except` drops the exception, so it is raised again until the block ends.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    ended, main_thread, report = threading.Event(), threading.get_ident(), sys.unraisablehook

    def stop(number: int, _: Any) -> None:
        received.append(number)
        raise Stopped(number)

    def stop_again(*_: Any) -> None:
        cleaning_up = sys.exc_info()[1] is not None
        if received and not cleaning_up and not ended.is_set():
            raise Stopped(received[0])

    def repeat() -> None:
        while not ended.wait(REPEAT_SECONDS):
            if received:
                signal.pthread_kill(main_thread, _REPEAT)

    def report_until_stopped(unraisable: Any) -> None:
        if not received:
            report(unraisable)

    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) is not signal.SIG_IGN]
    repeater = threading.Thread(target=repeat, daemon=True)
    repeater.start()
    sys.unraisablehook = report_until_stopped
    before = {_REPEAT: signal.signal(_REPEAT, stop_again)} | {n: signal.signal(n, stop) for n in numbers}
    try:
        yield
    finally:
        ended.set()
        repeater.join()
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:  # The hook stays, since half-built objects fail in their destructors.
            raise Stopped(received[0]) from None
        sys.unraisablehook = report
