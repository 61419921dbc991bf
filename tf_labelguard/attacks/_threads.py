"""Keeps small numerical jobs on one thread.

BLAS and OpenMP workers spin while they wait. With training on the same cores, that makes the attacks several
times slower, and training too.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

_blas_limited = threading.Lock()


@cache
def _pools(api: str) -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api=api)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    with ExitStack() as stack:
        # The limit is process-wide, so of overlapping callers only the first sets and restores it.
        if _blas_limited.acquire(blocking=False):
            stack.callback(_blas_limited.release)
            stack.enter_context(_pools("blas").limit(limits=1))
        yield


def one_openmp_thread() -> Any:
    """Call it after importing scikit-learn, which loads the library."""
    return _pools("openmp").limit(limits=1)
