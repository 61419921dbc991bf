"""Runs attacks over a stream of batches, or over arrays that are already in memory."""

import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tf_labelguard._base import _checks
from tf_labelguard.attacks._attack import (
    Attacker,
    Batch,
    Custom,
    Observation,
    Scored,
    ScoreFunction,
    arrays_of,
    is_finite,
)
from tf_labelguard.attacks._catalogue import ACCUMULATED_ATTACKS, ATTACKS, CATALOGUE, SHARED_ATTACKER, lacking
from tf_labelguard.attacks._history import ExampleSums, RecentScores, Window
from tf_labelguard.attacks._leak import Leak
from tf_labelguard.attacks._linalg import one_blas_thread


class AttackSuite:
    """Plays the partner over a stream of batches, and pools each attack's scores.

    Args:
        attacks: Names from `ATTACKS`; by default all. Each runs on the batches that have what it needs.
        custom: Further attacks by name: `fn(gradients, embeddings)` returns one score per row.
        window: Keeps memory flat. Results pool the newest batches that hold this many rows, up to 500,000
            scores. By default every score is kept.
        per_class: A window also reaches back until it holds this many rows of each class.
        widest: Bounds the cost: wider rows are projected to this width. The norm, informed and custom
            attacks always see whole rows.
        seed: Fixes the attackers' random choices.

    Attributes:
        batches: How many batches were observed, skipped ones included.
        skipped: How many of them held NaN or infinity, and were not scored.

    Example:
        rng = np.random.default_rng(0)
        labels = rng.random(1000) < 0.1
        gradients = (0.1 - labels)[:, None] * rng.normal(1, 0.3, (1000, 8))
        suite = lg.attacks.AttackSuite(["norm", "spectral"], window=50_000)
        for start in range(0, 1000, 250):
            suite.observe(lg.attacks.Batch(gradients[start : start + 250], labels[start : start + 250]))
        assert suite.results()["norm"].exceeds(0.7)
    """

    def __init__(
        self,
        attacks: Sequence[str] | None = None,
        *,
        custom: Mapping[str, ScoreFunction] | None = None,
        window: int | None = None,
        per_class: int = 100,
        widest: int | None = None,
        seed: int = 0,
    ) -> None:
        self._custom = dict(custom or {})
        for name, function in self._custom.items():
            if not isinstance(name, str) or name in ATTACKS:
                raise ValueError(f"{name!r} cannot name a custom attack. Use a string outside ATTACKS.")
            if not callable(function):
                raise ValueError(f"The attack {name!r} is not a function. Give fn(gradients, embeddings).")
        for setting, count in {"window": window, "per_class": per_class, "widest": widest}.items():
            if count is not None:
                _checks.count(setting, count)
        self._seed, self._widest = seed, widest
        names = [*self._checked(ATTACKS if attacks is None else attacks), *self._custom]
        self._attacker_of = {name: SHARED_ATTACKER.get(name, name) for name in names}
        self._attackers = {name: self._start(name) for name in self._attacker_of.values()}
        self._widths: dict[str, int] = {}
        recent = None if window is None else Window(window, per_class)
        self._histories = {}
        for name, attacker in self._attacker_of.items():
            kind = ExampleSums if name in ACCUMULATED_ATTACKS else RecentScores
            self._histories[name] = kind(recent, calibrated=self._attackers[attacker].calibrated)
        self.batches = self.skipped = 0

    @one_blas_thread()
    def observe(self, batch: Batch, *, only: Collection[str] | None = None) -> None:
        """Attacks one batch; with `only`, by just those of the suite's attacks."""
        chosen = self._histories if only is None else self._checked(only)
        self.batches += 1
        if not is_finite(batch):
            self.skipped += 1
            return
        if not len(batch.labels):
            return
        self._restart_if_reshaped(batch)
        able = [name for name in self._histories if name in chosen and not lacking(name, arrays_of(batch))]
        seen = Observation(batch, self.batches - 1, self._widest, able)
        attackers = dict.fromkeys(self._attacker_of[name] for name in able)
        # The residual attack goes first, so that the others find its eigendecomposition done.
        for attacker in sorted(attackers, key=lambda name: name != "residual"):
            self._keep(attacker, self._attackers[attacker].observe(seen))

    @one_blas_thread()
    def results(self, *, canaries: bool = False, since: int = 0) -> dict[str, Leak]:
        """The leak of each attack that has scored both classes.

        Args:
            canaries: Count only the rows flagged as canaries.
            since: An earlier value of `batches`, from which to pool.
        """
        held_back = {name: attacker.held_back() for name, attacker in self._attackers.items()}
        leaks = {}
        for name, history in self._histories.items():
            provisional = [each for each in held_back[self._attacker_of[name]] if name in each.wanted_by]
            if leak := history.leak(provisional, canaries, since):
                leaks[name] = leak
        return leaks

    def _keep(self, attacker: str, scores: list[Scored]) -> None:
        for scored in scores:
            for name in scored.wanted_by:
                if self._attacker_of[name] == attacker:
                    self._histories[name].add(scored)

    def _checked(self, names: Iterable[str]) -> list[str]:
        if isinstance(names, str):
            raise ValueError(f"Give a sequence of attack names, such as [{names!r}].")
        names, valid = list(names), [*ATTACKS, *self._custom]
        for name in names:
            if name not in valid:
                raise ValueError(f"There is no attack named {name!r}. Choose from {', '.join(valid)}.")
        return names

    def _start(self, name: str) -> Attacker:
        # A stream of its own, so that no figure depends on which other attacks run.
        rng = np.random.default_rng([self._seed, zlib.crc32(name.encode())])
        return Custom(rng, name, self._custom[name]) if name in self._custom else CATALOGUE[name](rng)

    def _restart_if_reshaped(self, batch: Batch) -> None:
        """What an attacker has learnt at one width, such as one sequence length, is useless at another."""
        widths = {name: array.shape[1] for name, array in arrays_of(batch).items() if array.ndim == 2}
        if any(self._widths.get(name, width) != width for name, width in widths.items()):
            for name, attacker in self._attackers.items():
                self._keep(name, attacker.held_back())
                self._attackers[name] = self._start(name)
            self._widths.clear()
        self._widths.update(widths)


class LeakReport(dict[str, float]):
    """Attack name to AUC. `details` has each attack's `Leak`; `skipped` counts non-finite batches."""

    def __init__(self, details: Mapping[str, Leak], skipped: int) -> None:
        super().__init__((name, leak.auc) for name, leak in details.items())
        self.details = dict(details)
        self.skipped = skipped


def leak_report(
    gradients: ArrayLike,
    labels: ArrayLike,
    *,
    batch_size: int | None = None,
    attacks: Sequence[str] | None = None,
    custom: Mapping[str, ScoreFunction] | None = None,
    seed: int = 0,
    **arrays: ArrayLike | None,
) -> LeakReport:
    """Runs every attack that the given arrays allow, and returns a dict from each name to its AUC.

    The result's `details` maps each name to its `Leak`.

    Args:
        gradients: What the partner received, with the rows in the order sent.
        labels: 0 or 1 for each row.
        batch_size: The rows of one step. By default all rows are one batch.
        attacks, custom, seed: As for `AttackSuite`.
        **arrays: As for `Batch`. `clean`, `embeddings`, `ids`, `if_negative` and `if_positive` allow further
            attacks. With `canaries`, only the rows that it flags are scored.

    Example:
        rng = np.random.default_rng(0)
        labels = rng.random(1000) < 0.1
        gradients = (0.1 - labels)[:, None] * rng.normal(1, 0.3, (1000, 8))
        report = lg.attacks.leak_report(gradients, labels, attacks=["norm", "spectral"])
        assert report["norm"] > 0.99
        print(report.details["norm"].standard_error)
    """
    suite = AttackSuite(attacks, custom=custom, seed=seed)
    whole = Batch(gradients, labels, **arrays)
    given, rows = arrays_of(whole), len(whole.labels)
    if len(np.unique(whole.labels)) < 2:
        raise ValueError("labels does not hold both classes. Give rows with positives and negatives.")
    if whole.canaries is not None and len(np.unique(whole.labels[whole.canaries])) < 2:
        raise ValueError("The canaries do not hold both classes. Flag more rows, or leave canaries out.")
    for name in attacks or ():
        if missing := lacking(name, given):
            raise ValueError(f"The {name} attack needs {' and '.join(missing)}. Give that, or leave it out.")
    size = rows if batch_size is None else _checks.count("batch_size", batch_size)
    for start in range(0, rows, size):
        part = whole if size >= rows else Batch(**{k: v[start : start + size] for k, v in given.items()})
        suite.observe(part)
    details = suite.results(canaries=whole.canaries is not None)
    if suite.skipped and not details:
        raise ValueError(
            f"Nothing could be scored: {suite.skipped} of {suite.batches} batches hold NaN or infinity. "
            "Leave out the steps that overflowed, or give the batch size so that only they are skipped."
        )
    return LeakReport(details, suite.skipped)
