"""The label-leak audit of gradients dumped from any framework."""

import os
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard.attacks import ATTACKS, Leak, leak_report
from tf_labelguard.attacks._catalogue import CATALOGUE, EMBEDDING_ATTACKS, INFORMED_ATTACKS

_REQUIRED = ("gradients", "labels")
_OPTIONAL = ("clean", "embeddings", "ids", "canaries", "if_negative", "if_positive")

_SAVE = "Write it with numpy.savez(FILE, gradients=..., labels=...)."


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
    arrays, ignored = _read_dump(path)
    given: dict[str, Any] = arrays
    try:
        report = leak_report(**given, batch_size=batch_size)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory. Give `batch_size`, or save fewer rows.") from error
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


def _read_dump(path: str | os.PathLike[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays that the attacks use, and the names of the others, which are not read. Nothing is run."""
    if Path(path).exists() and not Path(path).is_file():
        raise InputError(f"Cannot read {path}: it is a folder, pipe or device. Name a .npz file.")
    try:
        archive = zipfile.ZipFile(path)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError(f"{path} is not a .npz file, or is cut short. {_SAVE}") from error
    with archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        if missing := [name for name in _REQUIRED if name not in members]:
            found = ", ".join(map(ascii, list(members)[:8])) or "nothing"
            raise InputError(f"{path} has no array named {' or '.join(missing)}; it holds {found}. {_SAVE}")
        used = [name for name in (*_REQUIRED, *_OPTIONAL) if name in members]
        arrays = {name: _read(archive, members[name], f"{name} in {path}") for name in used}
    return arrays, [name for name in members if name not in used]


def _read(archive: zipfile.ZipFile, member: str, where: str) -> np.ndarray:
    try:
        with archive.open(member) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except MemoryError as error:
        raise InputError(f"{where} does not fit in memory. Save fewer rows.") from error
    except Exception as error:  # Each decompressor, and NumPy's header parser, has errors of its own.
        if "allow_pickle" in str(error):
            raise InputError(
                f"{where} holds Python objects, which are never loaded because that can run code. "
                "Save it as numbers, or IDs with .astype(str)."
            ) from error
        raise InputError(f"{where} is damaged or is not a NumPy array. {_SAVE}") from error
    if array.dtype.kind == "V":
        raise InputError(f"{where} holds records or bfloat16, which .npz cannot name. Save it as float32.")
    return array
