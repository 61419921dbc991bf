"""Reads the state of release 0.1.0, format 1, so that its runs can go on under protocol 1.

That release named a run's folder by a hash of the whole table as it was read, and kept a key in each.
"""

import hashlib
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import create_secret
from tf_labelguard.guards import parse
from tf_labelguard.parties import _protocol
from tf_labelguard.parties._history import EarlierRun
from tf_labelguard.parties._record import Answered, Record
from tf_labelguard.parties._runs import KEY, RESULT
from tf_labelguard.parties._schedule import TextOrderSchedule, ids_digest
from tf_labelguard.parties._store import CHECKPOINT, Store
from tf_labelguard.tabular import Encoder, Table

_DIGEST_BYTES = 32


class ReleasedTable:
    def __init__(self, table: Table, id_column: str, features: Sequence[str]) -> None:
        self._table, self._features, column = table, list(features), table.columns[id_column]
        texts = [column.levels[code].encode() for code in column.values.tolist()]
        self._order = np.array(sorted(range(len(texts)), key=texts.__getitem__))
        self._digest = ids_digest([texts[index] for index in self._order])

    def fingerprint(self, *settings: Any) -> str:
        digest = hashlib.sha256(self._digest + repr((self._features, settings)).encode())
        for column in (self._table.columns[name] for name in self._features):
            digest.update(column.values.tobytes() + repr(column.levels).encode())
        return digest.hexdigest()[:16]

    def encoder(self, schedule: TextOrderSchedule) -> Encoder:
        return Encoder.fit(self._table, self._features, self._order[schedule.train_positions])


class ReleasedRun:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def has_answers(self) -> bool:
        return any(self.folder.glob("*.step")) or ((self.folder / CHECKPOINT).exists() and self._step() > 0)

    @property
    def is_finished(self) -> bool:
        return (self.folder / RESULT).exists()

    @property
    def rows(self) -> int | None:
        """Only a result tells."""
        try:
            return int(self.document(RESULT)["rows"])
        except InputError:
            return None

    def document(self, name: str) -> dict[str, Any]:
        try:
            if (document := json.loads((self.folder / name).read_bytes())).pop("format") == 1:
                return dict(document)
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            pass
        raise self._damage(name)

    def checkpoint(self) -> tuple[int, dict[str, np.ndarray]]:
        try:
            with np.load(self.folder / CHECKPOINT) as arrays:
                state = dict(arrays)
            if state.pop("format") == 1:
                return int(state.pop("step")), state
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            pass
        raise self._damage(CHECKPOINT)

    def copy_active(self, store: Store, width: int, needs_key: bool) -> None:
        first, state = self.checkpoint()
        record = Record.create(store, first, state)
        for answered in self._answered(first, width):
            record.add(answered)
        if self.is_finished:
            store.save_document(RESULT, self.document(RESULT))
        if needs_key:
            try:
                create_secret(store.folder / KEY, (self.folder / KEY).read_text())
            except (OSError, UnicodeError):
                raise self._damage(KEY) from None

    def as_earlier_run(self) -> EarlierRun:
        """Only label DP left a key. Its accountant's total is the one float64 scalar of a checkpoint."""
        try:
            if self.is_finished:
                guard = parse(self.document(RESULT)["runs"][0]["guard"])
                return EarlierRun(
                    guard.has_proof and (self.folder / KEY).exists(),
                    guard.strength if guard.has_proof else 0.0,
                )
            if not (self.folder / KEY).exists():
                return EarlierRun(False)
            totals = [x for x in self.checkpoint()[1].values() if x.dtype == np.float64 and not x.ndim]
        except InputError:
            totals = []
        return EarlierRun(True, float(totals[0])) if totals and totals[0] else EarlierRun(None)

    def _step(self) -> int:
        try:
            return self.checkpoint()[0]
        except InputError:
            return 1

    def _answered(self, first: int, width: int) -> Iterator[Answered]:
        last = max((int(path.stem) for path in self.folder.glob("*.step")), default=-1)
        for step in range(first, last + 1):
            path = self.folder / f"{step}.step"
            data = path.read_bytes() if path.exists() else b""
            digest, values = data[1 : 1 + _DIGEST_BYTES], data[1 + _DIGEST_BYTES :]
            halves = values[: len(values) // 2], values[len(values) // 2 :]
            if data[:1] != b"\x01" or len(values) % 2 or hashlib.sha256(halves[0]).digest() != digest:
                raise self._damage(path.name)
            rows = len(halves[0]) // 4 // width
            matrices = (_protocol.Matrix(rows=rows, width=width, values=half) for half in halves)
            yield Answered(*(matrix.SerializeToString() for matrix in matrices))

    def _damage(self, name: str) -> InputError:
        cure = "Restore it from a backup, or give the active party a new `run_name`, which reveals more."
        return InputError(f"{self.folder / name} is missing or damaged. {cure}")


def released_labels_differ(folder: Path) -> InputError:
    return InputError(
        f"The labels differ from those of the run in {folder}, which keeps no first reports. Resume with the "
        "earlier data and `positive`, or give a new `run_name`, which reveals more."
    )


def released_active_runs(state: Path) -> list[ReleasedRun]:
    found = (
        ReleasedRun(path) for path in sorted(state.iterdir()) if re.fullmatch(r"[0-9a-f]{16}", path.name)
    )
    return [run for run in found if run.has_answers]
