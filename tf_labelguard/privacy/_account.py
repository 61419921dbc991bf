"""All that has been spent with one key. It only grows, and is on disk before a gradient leaves."""

import contextlib
import fcntl
import hashlib
import json
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import sync_folder, write_json
from tf_labelguard.pooling import bounds
from tf_labelguard.privacy._ledger import ReportLedger

_FORMAT = 1
_CARRIED = "carried over from saved weights"
_ROUNDING = 1e-9


class Cost(NamedTuple):
    """For the most exposed example: the epsilon of randomised response, and the sumKL of Gaussian noise."""

    epsilon: float = 0.0
    sum_kl: float = 0.0

    @property
    def stated_epsilon(self) -> float:
        """Of both together. With Gaussian noise it holds at `pooling.DELTA`."""
        return bounds(self.sum_kl, self.epsilon).epsilon if self.sum_kl else self.epsilon


def within(total: Any, cap: float | None) -> Any:
    return cap is None or total <= cap * (1 + _ROUNDING)


def over_cap(cap: float) -> str:
    return (
        f"Another draw of a label would spend more than max_epsilon={cap:g}, so no gradient is sent. Stop "
        "here or raise the cap. With ids= and the same key and settings, further epochs are free."
    )


class Account:
    """Named charges that add up. Without a folder it lasts as long as the process."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        self._charges: dict[str, Cost] = {}
        self._notes: list[str] = []
        self._ledger_names: list[str] = []
        self._ledgers: dict[str, ReportLedger] = {}
        self._thread_lock = threading.RLock()
        self._depth = 0

    def total(self) -> Cost:
        with self._thread_lock:
            self._load()
            charges = self._charges.values()
            return Cost(
                sum(cost.epsilon for cost in charges) + 0.0, sum(cost.sum_kl for cost in charges) + 0.0
            )

    def notes(self) -> list[str]:
        """Assumptions that earlier runs added, and that the total rests on."""
        with self._thread_lock:
            self._load()
            return list(self._notes)

    def has_paid(self, name: str) -> bool:
        with self._thread_lock:
            if name not in self._charges:
                self._load()
            return name in self._charges

    def pay(self, name: str, cost: Cost, cap: float | None = None) -> None:
        """Raises the charge `name` to `cost`. Paying it again is free. `cap` limits the total epsilon."""
        with self._thread_lock:
            if self._covers(name, cost):
                return
            with self.locked():
                if self._covers(name, cost):
                    return
                paid = self._charges.get(name, Cost())
                if cap is not None:
                    parts = zip(self.total(), _larger(paid, cost), paid, strict=True)
                    after = Cost(*(total + new - old for total, new, old in parts))
                    if not within(after.stated_epsilon, cap):
                        raise ValueError(over_cap(cap))
                self._save(charges={**self._charges, name: _larger(paid, cost)})

    def carry_over(self, epsilon: float, name: str | None) -> None:
        """Covers a total that saved weights hold. `name` is the last charge that they paid, if known."""
        if name is not None and not self.has_paid(name):
            self.pay(name, Cost(epsilon))
        if not within(epsilon, self.total().epsilon):
            with self.locked():
                others = self.total().epsilon - self._charges.get(_CARRIED, Cost()).epsilon
                self.pay(_CARRIED, Cost(epsilon - others))

    def note(self, assumption: str) -> None:
        if assumption not in self._notes:
            with self.locked():
                self._save(notes=list(dict.fromkeys([*self._notes, assumption])))

    def has_ledger(self, name: str) -> bool:
        with self._thread_lock:
            self._load()
            return name in self._ledger_names

    def ledger(self, name: str, report_bits: int) -> ReportLedger:
        """The first reports under the charge `name`."""
        if name not in self._ledgers:
            with self.locked():
                path = None if self.folder is None else self.folder / f"{name}.reports"
                if name not in self._ledger_names:
                    if path is not None and not path.exists():
                        ReportLedger.create(path)
                    self._save(ledgers=[*self._ledger_names, name])
                if name not in self._ledgers:
                    self._ledgers[name] = ReportLedger(path, report_bits)
        return self._ledgers[name]

    def sync(self) -> None:
        """Makes every report so far survive a power cut."""
        for ledger in list(self._ledgers.values()):
            ledger.sync()

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other threads and processes out, and reads what they have written."""
        with self._thread_lock, contextlib.ExitStack() as stack:
            if self.folder is not None and not self._depth:
                fcntl.flock(stack.enter_context(open_lock(self.folder)), fcntl.LOCK_EX)
                self._load()
            self._depth += 1
            try:
                yield
            finally:
                self._depth -= 1

    def _covers(self, name: str, cost: Cost) -> bool:
        return name in self._charges and _larger(self._charges[name], cost) == self._charges[name]

    def _load(self) -> None:
        if self.folder is None:
            return
        path = self.folder / "account.json"
        has_reports = any(self.folder.glob("*.reports"))  # First, since the account is written before them.
        if not path.exists() and not has_reports:
            return
        try:
            document = json.loads(path.read_bytes())
            if document["format"] != _FORMAT:
                raise InputError(f"{path} is from a newer tf_labelguard. Upgrade the package.")
            whole = document.pop("sha256") == _checksum(document)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError):
            whole = False
        if not whole:
            raise InputError(
                f"The privacy account {path} is missing or damaged, so what was spent is not known. Restore "
                "its folder from a backup, which spends nothing."
            )
        for name, cost in document["charges"].items():
            self._charges[name] = _larger(self._charges.get(name, Cost()), Cost(**cost))
        self._notes = list(dict.fromkeys([*document["notes"], *self._notes]))
        self._ledger_names = list(dict.fromkeys([*document["ledgers"], *self._ledger_names]))

    def _save(
        self,
        *,
        charges: dict[str, Cost] | None = None,
        notes: list[str] | None = None,
        ledgers: list[str] | None = None,
    ) -> None:
        """A change counts only once it is on disk."""
        charges, notes, ledgers = (
            charges or self._charges,
            notes or self._notes,
            ledgers or self._ledger_names,
        )
        if self.folder is not None:
            costs = {name: cost._asdict() for name, cost in charges.items()}
            document = {"format": _FORMAT, "charges": costs, "notes": notes, "ledgers": ledgers}
            write_json(
                self.folder / "account.json", {**document, "sha256": _checksum(document)}, durable=True
            )
        self._charges, self._notes, self._ledger_names = charges, notes, ledgers


def was_begun(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in (".lock", "account.json"))


def open_lock(folder: Path) -> Any:
    """Creates the folder if need be. Raises OSError where no account can be kept."""
    if not folder.is_dir():
        folder.mkdir(0o700, parents=True, exist_ok=True)
        sync_folder(folder.parent)
    return os.fdopen(os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o600), "rb")


def _larger(first: Cost, second: Cost) -> Cost:
    return Cost(max(first.epsilon, second.epsilon), max(first.sum_kl, second.sum_kl))


def _checksum(document: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
