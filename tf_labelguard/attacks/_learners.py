"""The models that every attacker and judge in the package learns with.

Each function returns a fitted scikit-learn classifier. That library loads slowly, so only on first use.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from tf_labelguard.attacks._linalg import one_blas_thread, thread_pools

_INTERRUPTED = "Training interrupted"


class Classifier(Protocol):
    classes_: np.ndarray

    def predict_proba(self, x: np.ndarray) -> np.ndarray: ...

    def decision_function(self, x: np.ndarray) -> np.ndarray:
        """Log-odds. Only the linear model and the trees have them."""


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """One thread is faster at these sizes, and a model that ran out of epochs is still a fair attacker.

    One that Ctrl-C cut short is not, yet scikit-learn's networks only warn of that.
    """
    from sklearn.exceptions import ConvergenceWarning

    with warnings.catch_warnings(), one_blas_thread(), thread_pools("openmp").limit(limits=1):
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("error", _INTERRUPTED)
        try:
            yield
        except UserWarning as warning:
            if str(warning).startswith(_INTERRUPTED):
                raise KeyboardInterrupt from None
            raise


@quietly()
def fit_linear(x: np.ndarray, y: np.ndarray, *, penalty: float = 1.0) -> Classifier:
    """Logistic regression, for columns of about unit variance."""
    from sklearn.linear_model import LogisticRegression

    return LogisticRegression(C=1 / penalty, max_iter=200).fit(x, y)


@quietly()
def fit_trees(
    x: np.ndarray,
    y: np.ndarray,
    *,
    seed: int,
    rounds: int = 60,
    weights: np.ndarray | None = None,
    **settings: float,
) -> Classifier:
    """Boosted trees. `settings` are scikit-learn's, such as `early_stopping`, which is off by default."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    options = {"early_stopping": False, **settings}
    return HistGradientBoostingClassifier(max_iter=rounds, random_state=seed, **options).fit(x, y, weights)


@quietly()
def fit_network(x: np.ndarray, y: np.ndarray, *, seed: int) -> Classifier:
    """Two hidden layers. It sees a fixed number of rows, since accuracy stands still on a weak signal."""
    from sklearn.neural_network import MLPClassifier

    epochs, batch_size = int(np.clip(600_000 // len(y), 8, 100)), min(256, len(y))
    network = MLPClassifier((64, 64), alpha=1e-2, batch_size=batch_size, max_iter=epochs, random_state=seed)
    return network.fit(x, y)


@quietly()
def fit_blend(x: np.ndarray, y: np.ndarray, *, seed: int) -> Classifier:
    """A linear model and a forest that weigh the classes alike, for few rows on any scale."""
    from sklearn.ensemble import ExtraTreesClassifier, VotingClassifier
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    options = {"class_weight": "balanced", "random_state": seed}
    linear = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, **options))
    forest = ExtraTreesClassifier(100, min_samples_leaf=max(2, len(y) // 200), **options)
    return VotingClassifier([("linear", linear), ("forest", forest)], voting="soft").fit(x, y)
