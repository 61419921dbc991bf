"""The one home of all that was spent with a key. It only grows, and is on disk before a gradient leaves."""

import contextlib
import functools
import os
import secrets
import struct
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import locked
from tf_labelguard._base._store import Store
from tf_labelguard.privacy import _entries
from tf_labelguard.privacy._cost import Cost
from tf_labelguard.privacy._key import Key
from tf_labelguard.privacy._ledger import Layout, Ledger, SortedFile, new_journal

FORMAT = 2
SUMMARY = "account.json"
CURE = (
    "Put back the account's folder as it was when the key was last used; an older copy will not do. If there "
    "is none, move away what is left, call lg.privacy.start_account(key_file, epsilon=..., sum_kl=...) with "
    "what label DP and pooled labels had spent, and raise `max_epsilon`: every label is then charged again."
)
_MARK = struct.Struct("<3q2dq")


class Mark(NamedTuple):
    """How far an account had come. Models and runs keep one, and so notice an account that was put back.

    Attributes:
        key: The key's fingerprint, or 0 before any training.
        stretch, entries: A place in the account's past. Each process that writes begins a new stretch.
        epsilon, sum_kl: The most that any label had cost.
    """

    key: int = 0
    stretch: int = 0
    entries: int = 0
    epsilon: float = 0.0
    sum_kl: float = 0.0
    by_user: int = 0

    @property
    def cost(self) -> Cost:
        return Cost(self.epsilon, self.sum_kl)

    def as_array(self) -> np.ndarray:
        return np.frombuffer(_MARK.pack(*self), "<i8")

    @classmethod
    def from_bytes(cls, data: bytes | np.ndarray) -> "Mark":
        return cls(*_MARK.unpack(bytes(data)))


class Charge(NamedTuple):
    """What the ledger's entries point to: one look of label DP, or one release of pooled labels.

    An example is reported or counted once under each `setting`.
    """

    setting: str
    cost: Cost
    task: str
    revision: int
    release: str = ""  # Its folder inside the account's.


@dataclass(frozen=True)
class Summary:
    """All of an account but its ledger and its releases.

    Attributes:
        salt: Set when an account was started anew, so that its draws are unrelated to the lost ones.
        by_user: Whether labels are charged to users. None until the first charge.
        spent: What the most exposed labels have cost. None of these covers another.
        carried: Costs from elsewhere, which any label may have had.
        stretches: Each stretch's number, and the count of entries when it began.
        examples: How many examples each charge has in the ledger's sorted files.
        group_choices: The groups that were chosen for each task of pooled labels.
        earlier: What `migrations` keeps of an account of an earlier format.
    """

    key: int
    layout: Layout
    salt: str = ""
    by_user: bool | None = None
    charges: list[Charge] = field(default_factory=list)
    spent: list[Cost] = field(default_factory=list)
    carried: dict[str, Cost] = field(default_factory=dict)
    stretches: list[tuple[int, int]] = field(default_factory=lambda: [(_new_stretch(), 0)])
    examples: dict[int, int] = field(default_factory=dict)
    group_choices: dict[str, Any] = field(default_factory=dict)
    earlier: dict[str, Any] | None = None

    @functools.cached_property
    def carried_cost(self) -> Cost:
        return functools.reduce(Cost.plus, self.carried.values(), Cost())

    @functools.cached_property
    def most(self) -> Cost:
        """No label has cost more, in either part."""
        return self.carried_cost.plus(Cost(*map(max, zip(Cost(), *self.spent, strict=True))))

    @classmethod
    def read(cls, store: Store) -> "Summary":
        stored = store.document(SUMMARY)
        journal, files = stored["layout"]
        typed = {
            "layout": Layout(journal, [SortedFile(*file) for file in files]),
            "charges": [Charge(name, Cost(*cost), *rest) for name, cost, *rest in stored["charges"]],
            "spent": [Cost(*cost) for cost in stored["spent"]],
            "carried": {name: Cost(*cost) for name, cost in stored["carried"].items()},
            "examples": {int(charge): count for charge, count in stored["examples"].items()},
        }
        return cls(**{**stored, **typed})


def store_in(folder: Path) -> Store:
    return Store(folder, "account", version=FORMAT, cure=CURE)


def write_empty_account(key: Key, folder: Path, **fields: Any) -> None:
    """`fields` are those of its `Summary` that differ from a new key's."""
    store = store_in(folder)
    store.save_document(SUMMARY, asdict(Summary(key.fingerprint, Layout(new_journal(store), []), **fields)))


class MarkFile:
    """The latest mark, beside the key. It outlives the account's folder, as a model does."""

    def __init__(self, key_file: Path) -> None:
        cure = "Delete it, if the account has not been put back to an older copy."
        self._store = Store(key_file.parent, "", version=FORMAT, cure=cure)
        self._name = f"{key_file.name}.mark"

    def read(self, key: Key) -> Mark:
        mark = Mark.from_bytes(self._store.read(self._name)) if self._store.has(self._name) else Mark()
        return mark if mark.key == key.fingerprint else Mark()

    def write(self, mark: Mark) -> None:
        if not os.access(self._store.folder, os.W_OK):  # A key on a read-only mount has none.
            return
        if self._store.has(self._name):
            self._store.overwrite(self._name, mark.as_array().tobytes())
        else:
            self._store.write(self._name, [mark.as_array().tobytes()])


class Account:
    """A key's open account. Threads and processes may share its folder. Use it inside `locked`."""

    summary: Summary
    ledger: Ledger

    def __init__(self, key: Key, folder: Path, mark_file: MarkFile) -> None:
        self.key, self.store, self._mark_file = key, store_in(folder), mark_file
        self._thread_lock, self._is_locked = threading.RLock(), False
        self._summary_file = folder / SUMMARY
        self._summary_bytes: bytes | None = None
        self._has_stretch = False
        self._latest = self._marked = mark_file.read(key)

    @contextlib.contextmanager
    def locked(self) -> Iterator["Account"]:
        """Keeps others out, reads what they have written, and refuses an account that has lost anything."""
        with self._thread_lock:
            if self._is_locked:
                yield self
                return
            if not self._summary_file.exists():
                raise self.store.damage(SUMMARY, "missing, so what this key's account has spent is not known")
            with locked(self.store.folder, wait=True):
                self._is_locked = True
                try:
                    self._catch_up()
                    if self._latest != self.mark():
                        self.require(self._latest)
                    yield self
                    self._latest = self.mark()
                finally:
                    self._is_locked = False

    def _catch_up(self) -> None:
        stored = self._summary_file.read_bytes()
        if stored != self._summary_bytes:
            summary = Summary.read(self.store)
            if summary.key != self.key.fingerprint:
                raise InputError(
                    f"{self.store.folder} is the account of another key. Give each key a folder of its own."
                )
            for charge in summary.charges:
                if charge.release and not self.store.has(charge.release):
                    raise self.store.damage(charge.release, "missing from the account")
            self.summary, self.ledger = summary, Ledger(self.store, summary.layout)
            self._summary_bytes = stored
        self.ledger.catch_up()

    def update(self, **changes: Any) -> None:
        """Changes the summary, which counts only once it is on disk."""
        if not self._has_stretch:
            changes["stretches"] = [*self.summary.stretches, (_new_stretch(), len(self.ledger))]
        summary = replace(self.summary, **changes)
        self.store.save_document(SUMMARY, asdict(summary))
        self.summary, self._has_stretch = summary, True
        self._summary_bytes = self._summary_file.read_bytes()

    def record(self, names: np.ndarray, values: np.ndarray) -> None:
        """Adds entries to the ledger."""
        if not self._has_stretch:
            self.update()
        if self.ledger.is_full:
            ledger = Ledger(self.store, self.ledger.merged())
            self.update(layout=ledger.layout, examples=dict(self.examples_by_charge()))
            self.ledger = ledger
            ledger.remove_other_files()
        self.ledger.add(names, values)

    def sync(self) -> None:
        """Makes all that was recorded survive a power cut."""
        with self.locked():
            self.ledger.sync()
            if (mark := self.mark()) != self._marked:
                self._mark_file.write(mark)
                self._marked = mark

    def examples_by_charge(self) -> Counter[int]:
        return Counter(self.summary.examples) + _entries.count_examples(self.ledger.journal_entries()[:, 1])

    def carry(self, name: str, cost: Cost) -> None:
        """Charges every label with what was spent elsewhere. The same name is charged once."""
        with self.locked():
            if not self.summary.carried.get(name, Cost()).covers(cost):
                self.update(carried={**self.summary.carried, name: cost})

    def spent(self) -> list[Cost]:
        """What the most exposed labels have cost in all."""
        with self.locked():
            return [self.summary.carried_cost.plus(cost) for cost in self.summary.spent or [Cost()]]

    def spent_with(self, costs: Iterable[Cost]) -> list[Cost]:
        """`summary.spent` once labels have these costs too."""
        spent = self.summary.spent
        for cost in costs:
            if not any(each.covers(cost) for each in spent):
                spent = [*(each for each in spent if not cost.covers(each)), cost]
        return spent

    def charges_with(self, charge: Charge) -> list[Charge]:
        """`summary.charges` with one more."""
        if len(self.summary.charges) >= _entries.MOST_CHARGES:
            raise InputError("This key's account is full. Start a new key for later examples.")
        return [*self.summary.charges, charge]

    def mark(self) -> Mark:
        with self.locked():
            summary, entries = self.summary, len(self.ledger)
        return Mark(summary.key, summary.stretches[-1][0], entries, *summary.most, bool(summary.by_user))

    def require_unit(self, by_user: bool) -> None:
        """A key is by user or by example from its first charge on."""
        if self.summary.by_user not in (None, by_user):
            raise InputError(
                "This key has charged labels by example, so it can give no bound for a user. Start a new key "
                "for later examples, with users= from its first step."
                if by_user
                else "This key charges labels by user, and rows with no user would void that bound. "
                "Give users=."
            )

    def require(self, mark: Mark) -> None:
        """Refuses to go on if this account has not come as far as `mark`."""
        if mark == Mark():
            return
        with self.locked():
            if mark.key not in (0, self.summary.key):
                raise InputError(
                    "This model or run was trained with another key, and a new key would randomise every "
                    "label afresh. Set key_file to the original file."
                )
            if mark.stretch <= 0:
                from tf_labelguard.migrations._account import covers_old_mark

                is_covered = covers_old_mark(self, mark)
            else:
                was_started_anew = bool(self.summary.salt)
                is_covered = self._has_reached(mark) or (
                    was_started_anew and self.summary.carried_cost.covers(mark.cost)
                )
            if not is_covered:
                spent = f"epsilon={mark.epsilon!r}" + (f", sum_kl={mark.sum_kl!r}" if mark.sum_kl else "")
                raise InputError(
                    f"The account {self.store.folder} is older than a model, a run or the key that has used "
                    f"it, so a changed label could show. {CURE} So far {spent} was spent."
                )

    def _has_reached(self, mark: Mark) -> bool:
        end = len(self.ledger)
        for number, start in reversed(self.summary.stretches):
            if number == mark.stretch:
                return mark.entries <= end and self.summary.most.covers(mark.cost)
            end = start
        return False


def _new_stretch() -> int:
    return 1 + secrets.randbits(62)
