"""Runs attacks over a stream of batches."""

import zlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Integral

import numpy as np

from tf_labelguard.attacks._attack import Attack, Step
from tf_labelguard.attacks._batch import Batch, is_finite
from tf_labelguard.attacks._catalogue import ATTACKS, CATALOGUE
from tf_labelguard.attacks._custom import Custom, ScoreFunction
from tf_labelguard.attacks._leak import Leak
from tf_labelguard.attacks._ledger import Ledger
from tf_labelguard.attacks._pool import Pool
from tf_labelguard.attacks._threads import one_blas_thread


class AttackSuite:
    """Plays the partner over a stream of batches, and pools each attack's scores.

    Args:
        attacks: Names from `ATTACKS`; by default all. Each runs on the batches that have what it needs.
        custom: Further attacks by name: `fn(gradients, embeddings)` returns one score per row.
        window: Keeps memory flat. Results pool the newest batches that hold this many rows and 100 of each
            class, up to 500,000 scores. By default every score is kept.
        seed: Fixes the attackers' random choices.

    Attributes:
        batches: How many batches were observed, skipped ones included.
        skipped: How many of them held NaN or infinity, and were not scored.
    """

    def __init__(
        self,
        attacks: Sequence[str] | None = None,
        *,
        custom: Mapping[str, ScoreFunction] | None = None,
        window: int | None = None,
        seed: int = 0,
    ) -> None:
        self._custom = dict(custom or {})
        for name, function in self._custom.items():
            if not isinstance(name, str) or name in CATALOGUE:
                raise ValueError(
                    f"{name!r} cannot name a custom attack. Use a string that is not in ATTACKS."
                )
            if not callable(function):
                raise ValueError(
                    f"The custom attack {name!r} is not a function. Give fn(gradients, embeddings)."
                )
        check_count("window", window)
        self._seed = seed
        names = [*self._checked(ATTACKS if attacks is None else attacks), *self._custom]
        self._attacks = {name: self._start(name) for name in names}
        self._pools: dict[str, Ledger | Pool] = {
            name: Ledger(window) if attack.per_example else Pool(window, calibrated=attack.calibrated)
            for name, attack in self._attacks.items()
        }
        self._widths: dict[str, dict[str, int]] = {name: {} for name in names}
        self.batches = 0
        self.skipped = 0

    @one_blas_thread()
    def observe(self, batch: Batch, *, only: Collection[str] | None = None) -> None:
        """Attacks one batch; with `only`, by just those of the suite's attacks."""
        chosen = self._attacks.keys() if only is None else self._checked(only)
        self.batches += 1
        if not is_finite(batch):
            self.skipped += 1
            return
        if not len(batch.labels):
            return
        step = Step(batch, self.batches - 1)
        # The residual attack goes first, so that the others find its eigendecomposition done.
        for name in sorted(self._attacks, key=lambda name: name != "residual"):
            if name in chosen and all(getattr(batch, need) is not None for need in self._attacks[name].needs):
                self._restart_if_reshaped(name, batch)
                for scored in self._attacks[name].observe(step):
                    self._pools[name].add(scored)

    @one_blas_thread()
    def results(self, *, canaries: bool = False, since: int = 0) -> dict[str, Leak]:
        """The leak of each attack that has scored both classes.

        Args:
            canaries: Count only the rows flagged as canaries.
            since: An earlier value of `batches`, from which to pool.
        """
        leaks = {
            name: self._pools[name].leak(attack.held_back(), canaries=canaries, since=since)
            for name, attack in self._attacks.items()
        }
        return {name: leak for name, leak in leaks.items() if leak is not None}

    def _checked(self, names: Iterable[str]) -> list[str]:
        if isinstance(names, str):
            raise ValueError(f"Give a sequence of attack names, such as [{names!r}].")
        names, valid = list(names), [*ATTACKS, *self._custom]
        for name in names:
            if name not in valid:
                raise ValueError(f"There is no attack named {name!r}. Choose from {', '.join(valid)}.")
        return names

    def _start(self, name: str) -> Attack:
        # A stream of its own, so that no figure depends on which other attacks run.
        rng = np.random.default_rng([self._seed, zlib.crc32(name.encode())])
        return Custom(rng, name, self._custom[name]) if name in self._custom else CATALOGUE[name](rng)

    def _restart_if_reshaped(self, name: str, batch: Batch) -> None:
        """What an attacker has learnt at one width, such as one sequence length, is useless at another."""
        matrices = {"gradients": batch.gradients, "embeddings": batch.embeddings}
        widths = {key: matrix.shape[1] for key, matrix in matrices.items() if matrix is not None}
        if any(self._widths[name].get(key, width) != width for key, width in widths.items()):
            for scored in self._attacks[name].held_back():
                self._pools[name].add(scored)
            self._attacks[name] = self._start(name)
        self._widths[name].update(widths)


def check_count(name: str, value: int | None) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or value < 1):
        raise ValueError(f"{name} must be a positive whole number of rows, not {value!r}.")
