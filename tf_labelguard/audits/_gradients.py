"""The label-leak audit of gradients dumped from any framework."""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard.attacks._catalogue import ATTACKS, EMBEDDING_ATTACKS, INFORMED_ATTACKS, lacking
from tf_labelguard.attacks._suite import LeakReport, leak_report
from tf_labelguard.audits._result import Rows, text_tables

_REQUIRED = ("gradients", "labels")
_USED = (*_REQUIRED, "clean", "embeddings", "ids", "canaries", "if_negative", "if_positive")
_SAVE = "Write it with numpy.savez(FILE, gradients=..., labels=...)."
_FROM_GRADIENTS = "From gradients"
_OTHER_TITLES = {
    **dict.fromkeys(EMBEDDING_ATTACKS, "From embeddings alone"),
    **dict.fromkeys(INFORMED_ATTACKS, "Worst case"),
}


class GradientAudit:
    """What the attacks read from a dump. `arrays` names all that the file holds."""

    def __init__(self, report: LeakReport, rows: int, arrays: list[str]) -> None:
        self.report, self.rows, self.arrays = report, rows, arrays
        # The headline is of the attacks that read gradients and do not know the head.
        self.strongest = max((name for name in report if name not in _OTHER_TITLES), key=report.__getitem__)
        self.auc = report[self.strongest]
        # Without canaries, a bound would measure the features and not the guard.
        bounds = (leak.epsilon_lower for leak in report.details.values())
        self.epsilon_lower = max(bounds) if "canaries" in arrays else None

    def document(self) -> dict[str, Any]:
        return {
            "format": 1,
            "auc": self.auc,
            "attack": self.strongest,
            "epsilon_lower": self.epsilon_lower,
            "leak_auc": dict(self.report),
            "attacks": {name: leak.document() for name, leak in self.report.details.items()},
            "rows": self.rows,
            "on_canaries": "canaries" in self.arrays,
            "skipped_batches": self.report.skipped,
        }

    def __str__(self) -> str:
        tables: dict[str, Rows] = {}
        for name, leak in self.report.details.items():
            rates = {"TPR at 1% FPR": leak.tpr_at_1pct_fpr, "at 0.1%": leak.tpr_at_0_1pct_fpr}
            sample = {"chance up to": leak.chance, "positives": f"{leak.positives:,}"}
            title = _OTHER_TITLES.get(name, _FROM_GRADIENTS)
            tables.setdefault(title, []).append({"attack": name, "AUC": leak.auc, **rates, **sample})
        scored = "the canaries among " if "canaries" in self.arrays else ""
        verdict = "above" if self.auc > self.report.details[self.strongest].chance else "within"
        lines = [
            f"Label leak on {scored}{self.rows:,} rows\n",
            *(f"{table}\n" for table in text_tables(tables)),
            f"The strongest attack on gradients is {self.strongest}: AUC {self.auc:.3f}, {verdict} chance.",
        ]
        if self.epsilon_lower is None:
            lines.append("Without canaries, the figures include what features predict anyway.")
        elif self.epsilon_lower:
            lines.append(f"With 95% confidence, epsilon is at least {self.epsilon_lower:.2f}.")
        if absent := [f"{name} (needs {self._lack(name)})" for name in ATTACKS if name not in self.report]:
            lines.append(f"Not run: {', '.join(absent)}.")
        if self.report.skipped:
            lines.append(f"Batches skipped for NaN or infinity: {self.report.skipped:,}.")
        if unused := [ascii(name) for name in self.arrays if name not in _USED]:
            lines.append(f"Arrays not used: {', '.join(unused)}.")
        return "\n".join(lines)

    def _lack(self, attack: str) -> str:
        missing = " and ".join(lacking(attack, self.arrays))
        return missing or ("repeated ids" if "ids" in lacking(attack, ()) else "more rows")


def audit_gradients(path: str | Path, *, batch_size: int | None = None) -> GradientAudit:
    """Runs every attack that the arrays of a .npz file allow. Its other arrays are not read."""
    if batch_size is not None and batch_size < 1:
        raise InputError(f"The batch size is {batch_size}. Give the number of rows in one training step.")
    with _open(Path(path)) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        if missing := [name for name in _REQUIRED if name not in members]:
            found = ", ".join(map(ascii, list(members)[:8])) or "nothing"
            raise InputError(f"{path} has no array named {' or '.join(missing)}; it holds {found}. {_SAVE}")
        try:
            arrays: dict[str, Any] = {key: _read(archive, members[key]) for key in _USED if key in members}
            report = leak_report(**arrays, batch_size=batch_size)
        except ValueError as error:
            raise InputError(f"{path}: {error}") from error
        except MemoryError as error:
            raise InputError(
                f"{path} does not fit in memory. Give `batch_size`, or save fewer rows."
            ) from error
    return GradientAudit(report, len(arrays["labels"]), list(members))


def _open(path: Path) -> zipfile.ZipFile:
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot read {path}: it is a folder, pipe or device. Name a .npz file.")
    try:
        return zipfile.ZipFile(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its name and permissions.") from error
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError(f"{path} is not a .npz file, or is cut short. {_SAVE}") from error


def _read(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    try:
        with archive.open(member) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except MemoryError:
        raise
    except Exception as error:  # Each decompressor, and NumPy's header parser, has errors of its own.
        if "allow_pickle" in str(error):
            raise ValueError(
                f"{member} holds Python objects, which are never loaded because that can run code. "
                "Save it as numbers, or IDs with .astype(str)."
            ) from error
        raise ValueError(f"{member} is damaged or is not a NumPy array. {_SAVE}") from error
    if array.dtype.kind == "V":
        raise ValueError(f"{member} holds records or bfloat16, which .npz cannot name. Save it as float32.")
    return array
