"""Black-box membership inference against a classifier."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import logit
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.neural_network import MLPClassifier

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard.attacks._learners import quietly
from tf_labelguard.audits import _socinf
from tf_labelguard.audits._result import Audit, Rows, attack_model, aucs, findings
from tf_labelguard.audits._targets import (
    Records,
    Train,
    known_recipe,
    query,
    require_alike,
    require_disjoint,
    vectoriser,
)

_LEAST_MEMBERS, _LEAST_BUDGET = 100, 1000
_MOST_SCORED, _MOST_KNOWN, _MOST_SYNTHETIC = 5000, 4000, 10_000
_REFERENCES = 16
_REMEDY = "regularise or stop earlier to close the train-test gap, and export with decimals= or label_only=."
# The export's options, as applied to answers that have been paid for already.
_MITIGATIONS = {
    "as served": lambda scores: scores,
    "decimals=1": lambda scores: scores.round(1),
    "label_only=True": lambda scores: np.eye(scores.shape[1])[scores.argmax(1)],
}


def _own(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The probability of each record's own label."""
    return scores[np.arange(len(y)), y]


def _log_odds(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return logit(np.clip(_own(scores, y), 1e-9, 1 - 1e-9))


def _features(scores: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.column_stack([_own(scores, y), _log_odds(scores, y), scores.max(1), np.eye(scores.shape[1])[y]])


class _Shadows:
    """Models of the attacker's own, each trained on half of its records (Shokri et al. 2017)."""

    def __init__(self, x: np.ndarray, y: np.ndarray, classes: int, seed: int) -> None:
        first, self._classes, self._seed = np.arange(len(y)) % 2 == 0, np.eye(classes), seed
        network = MLPClassifier(128, learning_rate_init=5e-3, max_iter=60, batch_size=64, random_state=seed)
        kinds = network, RandomForestClassifier(50, random_state=seed)
        with quietly():
            self._models = [clone(kind).fit(x[half], y[half]) for kind in kinds for half in (first, ~first)]
        self._answers = np.concatenate(self.predict(x))
        self._y, self._is_member = np.tile(y, 4), np.concatenate([first, ~first] * 2)

    def predict(self, x: np.ndarray) -> list[np.ndarray]:
        """Each model's answers, with 0 for a class that it never saw."""
        return [m.predict_proba(x)[:, : len(m.classes_)] @ self._classes[m.classes_] for m in self._models]

    def threshold(self, limit: Callable[[np.ndarray], np.ndarray]) -> float:
        """The log-odds that best separate their members from the rest (Yeom et al. 2018)."""
        scores = _log_odds(limit(self._answers), self._y)
        candidates = np.unique(np.quantile(scores, np.linspace(0, 1, 101)))
        return float(max(candidates, key=lambda each: np.mean((scores > each) == self._is_member)))

    def classifier(self, limit: Callable[[np.ndarray], np.ndarray]) -> Callable[[np.ndarray], np.ndarray]:
        """Tells members by the `_features` of their answers, as it learnt to for these models."""
        return attack_model(_features(limit(self._answers), self._y), self._is_member, self._seed)


def _reference_answers(
    train: Train, records: Records, y: np.ndarray, scored: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """The answers to the `scored` rows of models like the target. Half of them have trained on each row."""
    halves = (half for _ in range(_REFERENCES // 2) for half in np.array_split(rng.permutation(len(y)), 2))
    models = (train(records.take(half).for_target(), y[half]) for half in halves)
    return [query(model, records.take(scored)) for model in models]


def _rmia(answers: np.ndarray, references: list[np.ndarray], y: np.ndarray) -> np.ndarray:
    """How much likelier the target finds each record's label than the references do on average.

    The method is that of "Low-Cost High-Power Membership Inference Attacks" (Zarifzadeh, Liu and Shokri). Its
    last step ranks this ratio among those of other records, which changes no point of the ROC curve.
    """
    if any(each.shape != answers.shape for each in references):
        raise InputError("The models of `train` score other classes than the target. Give its own recipe.")
    return np.log((_own(answers, y) + 1e-9) / (_own(np.mean(references, 0), y) + 1e-9))


def _labelled(name: str, pair: Any) -> tuple[Records, np.ndarray]:
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise InputError(f"{name} must be a pair (records, labels).")
    records, y = Records.of(pair[0]), np.asarray(pair[1])
    y = y.argmax(1) if y.ndim == 2 and y.shape[1] > 1 else y.ravel()
    if len(y) != len(records) or y.dtype.kind not in "biuf" or np.any((y < 0) | (y % 1 != 0)):
        raise InputError(f"{name} need one class number for each record.")
    return records, y.astype(int)


def audit_membership(
    target: Any,
    members: tuple[Any, Any],
    non_members: tuple[Any, Any],
    *,
    train: Train | str | None = None,
    query_budget: int = 20_000,
    synthesis: str = "marginals",
    seed: int = 0,
) -> Audit:
    """Can a caller tell which records a classifier was trained on, from its answers alone?

    Half of the non-members become the attacker's own data, and are never scored.

    Args:
        target: A function from records to class probabilities or logits, a classifier with `predict_proba`,
            the path of a SavedModel, or a `serving.Client`. If it is None, `train` makes it from the members.
        members: `(records, class numbers)` from the training set. Records are an array or a dict of columns.
        non_members: The same, from a random hold-out.
        train: The target's recipe: a function from `(records, class numbers)` to a model like it, or "trees",
            "network" or "linear". It is called 16 times, for RMIA, which is by far the strongest attack.
        query_budget: The most records that the target is asked about.
        synthesis: What SocInf knows to make records from: "marginals" or only the "format".
    """
    _checks.choice("synthesis", synthesis, ("marginals", "format"))
    _checks.count("query_budget", query_budget, least=_LEAST_BUDGET)
    (inside, y_in), (outside, y_out) = _labelled("members", members), _labelled("non_members", non_members)
    if len(inside) < _LEAST_MEMBERS or len(outside) < 3 * _LEAST_MEMBERS:
        raise InputError(
            f"The audit needs {_LEAST_MEMBERS} members and {3 * _LEAST_MEMBERS} non-members, but has "
            f"{len(inside):,} and {len(outside):,}. Give more rows."
        )
    both, y, rng = inside.join(outside), np.concatenate([y_in, y_out]), np.random.default_rng(seed)
    require_disjoint(both, len(inside))
    others, spare = np.array_split(len(inside) + rng.permutation(len(outside)), 2)
    count, known = min(len(inside), len(others), _MOST_SCORED, query_budget // 4), spare[:_MOST_KNOWN]
    scored = np.concatenate([rng.permutation(len(inside))[:count], others[:count]])
    truth, vectorise = scored < len(inside), vectoriser(both.take(known))
    x = vectorise(both.take(scored))
    require_alike(np.column_stack([x, y[scored]]), truth, rng)

    train = known_recipe(train) if isinstance(train, str) else train
    if target is None and train is not None:
        target = train(inside.for_target(), y_in)
    spare_queries = min(query_budget - len(scored), _MOST_SYNTHETIC)
    synthetic = _socinf.synthesise(both.take(known), spare_queries, synthesis, rng)
    answers, probes = np.split(query(target, both.take(scored).join(synthetic)), [len(scored)])
    if y.max() >= (classes := answers.shape[1]):
        raise InputError(f"The target scores {classes} classes, and the labels have more. Check them.")
    # The references train on halves of these rows, which makes them as large as the target if rows allow.
    candidates = np.concatenate([np.arange(len(inside)), np.concatenate([others, spare])[: len(inside)]])
    places = np.concatenate([scored[:count], len(inside) + np.arange(count)])
    references = _reference_answers(train, both.take(candidates), y[candidates], places, rng) if train else []
    shadows, y = _Shadows(vectorise(both.take(known)), y[known], classes, seed), y[scored]
    ease = _own(np.mean(shadows.predict(x), 0), y)  # How well models without the record do.

    found, agreement = {}, {}
    for option, limit in _MITIGATIONS.items():
        seen, scores = limit(answers), {}
        scores["SocInf"], agreement[option] = _socinf.attack(vectorise(synthetic), limit(probes), seen, seed)
        scores["loss threshold"] = _log_odds(seen, y) - shadows.threshold(limit)
        scores["calibrated loss"] = _own(seen, y) - ease
        scores["shadow models"] = shadows.classifier(limit)(_features(seen, y))
        if references:
            scores["RMIA"] = _rmia(seen, [*map(limit, references)], y)
        found[option] = findings(scores, truth)
    on_members, on_others = (float(np.mean(answers.argmax(1)[rows] == y[rows])) for rows in (truth, ~truth))
    accuracy = {"train accuracy": on_members, "test accuracy": on_others, "gap": on_members - on_others}
    queries = len(answers) + len(probes)
    tables: dict[str, Rows] = {
        "AUC under each export option": [{"option": name, **aucs(each)} for name, each in found.items()],
        "The target": [{"queries": queries, **accuracy, "mimic agreement": agreement["as served"]}],
    }
    return Audit("membership", found["as served"], _REMEDY, tables)
