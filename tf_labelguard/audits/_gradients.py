"""The label-leak audit of gradients dumped from any framework."""

import os
from dataclasses import dataclass
from typing import Any

from tf_labelguard._base._errors import InputError
from tf_labelguard.attacks import ATTACKS, Leak, leak_report
from tf_labelguard.attacks._catalogue import CATALOGUE, EMBEDDING_ATTACKS, INFORMED_ATTACKS
from tf_labelguard.audits._dump import read_dump


@dataclass(frozen=True)
class GradientAudit:
    leaks: dict[str, Leak]
    rows: int
    on_canaries: bool
    skipped_batches: int
    absent: dict[str, str]  # Attack name to what it lacked.
    ignored: list[str]  # Arrays in the file that no attack uses.

    @property
    def from_gradients(self) -> list[str]:
        return [name for name in self.leaks if name not in (*EMBEDDING_ATTACKS, *INFORMED_ATTACKS)]

    @property
    def from_embeddings(self) -> list[str]:
        return [name for name in self.leaks if name in EMBEDDING_ATTACKS]

    @property
    def informed(self) -> list[str]:
        return [name for name in self.leaks if name in INFORMED_ATTACKS]

    @property
    def epsilon_lower(self) -> float | None:
        """The highest bound of any attack. Without canaries it would measure the features, not the guard."""
        return max(leak.epsilon_lower for leak in self.leaks.values()) if self.on_canaries else None

    @property
    def worst(self) -> str:
        return max(self.from_gradients, key=lambda name: self.leaks[name].auc)

    def document(self) -> dict[str, Any]:
        return {
            "format": 1,
            "auc": self.leaks[self.worst].auc,
            "attack": self.worst,
            "epsilon_lower": self.epsilon_lower,
            "leak_auc": {name: leak.auc for name, leak in self.leaks.items()},
            "attacks": {name: leak.document() for name, leak in self.leaks.items()},
            "rows": self.rows,
            "on_canaries": self.on_canaries,
            "skipped_batches": self.skipped_batches,
        }


def audit_gradients(path: str | os.PathLike[str], *, batch_size: int | None = None) -> GradientAudit:
    if batch_size is not None and batch_size < 1:
        raise InputError(f"The batch size is {batch_size}. Give the number of rows in one training step.")
    arrays, ignored = read_dump(path)
    given: dict[str, Any] = arrays
    try:
        report = leak_report(**given, batch_size=batch_size)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory. Give --batch-size, or save fewer rows.") from error
    return GradientAudit(
        leaks=report.details,
        rows=len(arrays["labels"]),
        on_canaries="canaries" in arrays,
        skipped_batches=report.skipped,
        absent={name: _lack(name, set(arrays)) for name in ATTACKS if name not in report},
        ignored=ignored,
    )


def _lack(attack: str, arrays: set[str]) -> str:
    missing = " and ".join(need for need in CATALOGUE[attack].needs if need not in arrays)
    return missing or ("repeated ids" if CATALOGUE[attack].per_example else "more rows")
