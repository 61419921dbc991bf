"""A partner who crafts its embeddings, to make the gradients of a few chosen rows stand out."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tf_labelguard._base import _checks
from tf_labelguard.attacks._batch import Batch
from tf_labelguard.attacks._leak import Leak
from tf_labelguard.attacks._linalg import Matrix, tame
from tf_labelguard.attacks._outliers import OutlierAttack

_TARGET_SHARES = {"constant_vectors": 0.03, "large_vector": 0.02}
CRAFTED_ATTACKS = tuple(_TARGET_SHARES)
"""The names of the attacks that `crafted_leak` takes."""

_LARGE = 1000.0  # As a multiple of an honest embedding's length.
_LEAST_RATE = 0.05


def crafted_leak(
    attack: str,
    send: Callable[..., ArrayLike],
    batches: Iterable[Sequence[Any]],
    *,
    rate: float | None = None,
    seed: int = 0,
) -> Leak | None:
    """Plays a dishonest partner against your own head and guard, and returns the leak on its target rows.

    The targets' labels are drawn anew, so they are canaries. The result is None if they have one class.

    Args:
        attack: "constant_vectors" sends one vector for 3% of the rows and another for all the rest.
            "large_vector" sends the honest embeddings, but one very large vector for 2% of the rows.
        send: Called as `send(embeddings, labels, *rest)`, it returns the gradient that the partner gets.
            `ActiveParty.train_step` is such a function. It trains the head, so give it a copy.
        batches: Each is `(embeddings, labels, *rest)`, as an honest partner's step would be. The first
            is sent as it is. About 2,000 targets give an error near 0.015.
        rate: The share of positives among the targets. By default the batch's, and at least 0.05.
        seed: Fixes the vectors, the targets and their labels.

    Example:
        def send(embeddings, labels):  # A logistic head with no guard.
            return (1 / (1 + np.exp(-embeddings.mean(axis=1))) - labels)[:, None] * np.ones(8)

        rng = np.random.default_rng(0)
        batches = [(rng.normal(size=(1000, 8)), rng.random(1000) < 0.3)] * 10
        assert lg.attacks.crafted_leak("constant_vectors", send, batches).auc > 0.9
    """
    share = _TARGET_SHARES[_checks.choice("attack", attack, CRAFTED_ATTACKS)]
    if rate is not None:
        _checks.number("rate", rate, below=1)
    rng, reader = np.random.default_rng(seed), OutlierAttack()
    vectors: np.ndarray | None = None  # The common one and the targets', each with entries of about 1.
    for honest, given_labels, *rest in batches:
        embeddings, labels = np.array(honest), np.array(given_labels)
        truth = Batch(np.zeros(len(embeddings)), labels, embeddings=embeddings).labels
        if embeddings.dtype.kind in "biu":
            raise ValueError(f"embeddings has type {embeddings.dtype.name}. Give floats.")
        if len(truth) < 2:
            continue
        if vectors is None:
            vectors = _choose_vectors(attack, _received(send(embeddings, labels, *rest), embeddings), rng)
            continue
        targets = rng.permutation(len(truth)) < max(share * len(truth), 1)
        truth[targets] = rng.random(targets.sum()) < (rate or max(truth.mean(), _LEAST_RATE))
        one_hot = labels.shape[1:] == (2,)
        labels[...] = np.column_stack([~truth, truth]) if one_hot else truth.reshape(labels.shape)
        _craft(attack, embeddings, targets, vectors)
        reader.observe(_received(send(embeddings, labels, *rest), embeddings), truth, targets)
    return reader.result()


def _received(gradient: ArrayLike, embeddings: np.ndarray) -> np.ndarray:
    rows = np.asarray(gradient, np.float64)
    if rows.shape != embeddings.shape:
        raise ValueError(
            f"send returned shape {rows.shape} for embeddings of {embeddings.shape}. Return their gradient."
        )
    return rows.reshape(len(rows), -1)


def _choose_vectors(attack: str, gradients: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The large vector follows the gradients' top direction, where the head reacts most."""
    vectors = rng.normal(size=(2, gradients.shape[1]))
    if attack == "large_vector" and np.isfinite(gradients).all() and gradients.any():
        vectors[1] = rng.choice([-1, 1]) * Matrix(tame(gradients)).top * np.sqrt(gradients.shape[1])
    return vectors


def _craft(attack: str, embeddings: np.ndarray, targets: np.ndarray, vectors: np.ndarray) -> None:
    """Overwrites rows in place."""
    common, special = vectors.reshape(2, *embeddings.shape[1:])
    if attack == "constant_vectors":
        embeddings[~targets], embeddings[targets] = common, special
    else:
        size = _LARGE * (np.sqrt(np.mean(np.square(embeddings, dtype=np.float64))) or 1.0)
        largest = np.finfo(np.float16).max if embeddings.dtype == np.float16 else np.inf
        embeddings[targets] = np.clip(size * special, -largest, largest)
