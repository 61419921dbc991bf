"""The setting in which scikit-learn's models are fitted."""

import contextlib
import warnings
from collections.abc import Iterator

from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

_INTERRUPTED = "Training interrupted"


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """One BLAS thread is faster at these sizes, and a model that ran out of epochs is still a fair attacker.

    One that Ctrl-C cut short is not, yet scikit-learn's networks only warn of that.
    """
    with warnings.catch_warnings(), threadpool_limits(1):
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("error", _INTERRUPTED)
        try:
            yield
        except UserWarning as warning:
            if str(warning).startswith(_INTERRUPTED):
                raise KeyboardInterrupt from None
            raise
