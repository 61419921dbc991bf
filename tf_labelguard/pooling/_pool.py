"""Decides which rows need a new release, and has it charged and recorded before it is used."""

import json
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._ids import id_numbers
from tf_labelguard.pooling._counting import Batch, TokenSpool, shares_of
from tf_labelguard.pooling._fit import SoftLabeller, fit
from tf_labelguard.pooling._noise import GRID
from tf_labelguard.pooling._release import CountRelease
from tf_labelguard.pooling._tokens import find, token_columns
from tf_labelguard.privacy import _entries
from tf_labelguard.privacy._account import Account, Charge
from tf_labelguard.privacy._cost import Cost, cap_for
from tf_labelguard.privacy._history import EXAMPLES, USERS, History, ranks_among_equals
from tf_labelguard.privacy._key import digest
from tf_labelguard.privacy._opening import PathLike, open_account
from tf_labelguard.privacy._rows import NEEDS_IDS, IdCheck, Rows

RECENT_RELEASES = 30
_LEAST_SUM_KL = 1e-9
_ROWS_AT_ONCE = 2**20
TOKEN_HASH = np.uint64(2**_entries.REPORT_BITS - 1)  # An entry keeps this much, where a report would be.
_NOT_YET_RELEASED = Charge("", Cost(), "", 0)


@dataclass(frozen=True)
class Terms:
    """What a release depends on, apart from its rows. Under the same terms a row is counted once."""

    sum_kl: float
    task: str
    revision: int

    def __post_init__(self) -> None:
        if _checks.number("sum_kl", self.sum_kl) < _LEAST_SUM_KL:
            raise ValueError(f"sum_kl must be at least {_LEAST_SUM_KL:g}, but is {self.sum_kl!r}.")
        _checks.count("revision", self.revision, least=0)

    @property
    def cost(self) -> Cost:
        return Cost(sum_kl=float(self.sum_kl))

    def charge(self, columns: list[str], release: str = "") -> Charge:
        setting = f"pooled/{json.dumps([self.cost.sum_kl, int(self.revision), columns, self.task])}"
        return Charge(setting, self.cost, self.task, int(self.revision), release)


class Labeller:
    """Gives each row a soft label. An example that has `moved` to other tokens keeps its first one."""

    def __init__(self, releases: list[CountRelease], moved: np.ndarray) -> None:
        self.by_tokens, self._moved = fit(releases), moved
        if len(moved):
            ids, tokens = map(np.concatenate, zip(*(each.tokens_of(moved) for each in releases), strict=True))
            order = np.argsort(ids)
            first_groups = dict(zip(self.by_tokens.columns, tokens[order].T, strict=True))
            self._moved, self._first_labels = ids[order], self.by_tokens(first_groups)

    def __call__(self, groups: Any, names: Mapping[str, Any]) -> np.ndarray:
        soft = self.by_tokens(groups)
        if len(self._moved):
            places, has_moved = find(self._moved, Rows.named(names, len(soft)).ids)
            soft[has_moved] = self._first_labels[places[has_moved]]
        return soft


class _Plan:
    """Decides which rows a new release counts, and then makes it. The account must be locked throughout.

    Attributes:
        shares: Each row's weight in the release, in steps of the grid.
        holders: The releases that hold some of the rows, by the numbers of their charges.
        moved: The IDs that were counted with other tokens.
    """

    def __init__(self, account: Account, spool: TokenSpool, charge: Charge, cap: float) -> None:
        self._account, self._spool, self._charge, self._cap = account, spool, charge, cap
        self.shares = np.zeros(len(spool.weights), np.int64)
        self.holders: set[int] = set()
        self._spent: list[Cost] = []
        self.moved: list[np.ndarray] = []
        self._example_names = np.zeros(len(spool.weights), np.uint64)
        self._user_names = np.zeros(0, np.uint64)
        firsts, owners = spool.names.first_of_each_id()
        self._check = IdCheck()
        self._check.see_repeats(spool.token_hashes, spool.token_hashes[firsts[owners]])
        new = np.concatenate([self._new_among(part) for part in _parts(firsts)])
        if spool.names.users is None:
            self.shares[new] = shares_of(spool.weights[new], 1)
        elif len(new):
            self._share_by_user(new, spool.names.users[new])

    def _new_among(self, places: np.ndarray) -> np.ndarray:
        rows = self._spool.names.take(places)
        past = History(self._account, EXAMPLES, rows.ids, self._charge.setting)
        self._check.see_earlier(rows, _entries.payloads_of(past.value) >> _entries.REPORT_BITS)
        self.holders.update(np.unique(_entries.charges_of(past.value[past.value != 0])).tolist())
        has_other_tokens = (past.value ^ self._spool.token_hashes[places]) & TOKEN_HASH != 0
        self.moved.append(rows.ids[(past.value != 0) & has_other_tokens])
        (new,) = np.nonzero(past.value == 0)
        if rows.users is None:
            self._spent += past.spent_after(new, self._charge.cost, self._cap)
        self._example_names[places[new]] = past.next_names(new)
        return places[new]

    def _share_by_user(self, new: np.ndarray, users: np.ndarray) -> None:
        """A user who was counted under these terms before is left out, unless the cap allows another time."""
        is_kept = ranks_among_equals(users) < GRID  # More rows would each get a share of 0.
        distinct, owners, counts = np.unique(users[is_kept], return_inverse=True, return_counts=True)
        past = History(self._account, USERS, distinct, self._charge.setting)
        cost = self._charge.cost
        is_counted = (past.times == 0) | past.can_afford(np.arange(len(distinct)), cost, self._cap)
        kept, counted = new[is_kept], np.flatnonzero(is_counted)
        self.shares[kept] = shares_of(self._spool.weights[kept], counts[owners]) * is_counted[owners]
        self._spent = past.spent_after(counted, cost, self._cap)
        self._user_names = past.next_names(counted)

    def release(self) -> None:
        """Until the last step the entries point to an empty charge, so a crash leaves the rows uncounted."""
        account, spool, by_user = self._account, self._spool, self._spool.names.users is not None
        number, release = len(account.summary.charges), CountRelease.create(account.store.folder)
        seed = [digest(account.key.derived("pooled")), number]
        seeded = np.random.default_rng(seed) if account.key.is_throwaway else None
        spool.count(self.shares, self._charge.cost.sum_kl, release, seeded)

        account.update(charges=account.charges_with(_NOT_YET_RELEASED))
        for part in _parts(self._user_names):
            account.record(part, _entries.values_for(number, _entries.PAYS, np.zeros(len(part))))
        flags = _entries.IS_EXAMPLE if by_user else _entries.IS_EXAMPLE | _entries.PAYS
        for part in _parts(np.flatnonzero(self.shares)):
            values = _entries.values_for(number, flags, spool.names.samples[part] << _entries.REPORT_BITS)
            account.record(self._example_names[part], values | (spool.token_hashes[part] & TOKEN_HASH))
        account.sync()

        charges = [*account.summary.charges[:number], self._charge._replace(release=release.name)]
        account.update(charges=charges, spent=account.spent_with(self._spent), by_user=by_user)
        self.holders.add(number)


def _parts(values: np.ndarray) -> list[np.ndarray]:
    return [values[start : start + _ROWS_AT_ONCE] for start in range(0, len(values), _ROWS_AT_ONCE)]


def release_and_fit(account: Account, batches: Iterable[Batch], terms: Terms, cap: float) -> Labeller:
    """Releases the rows that are new, and fits to the releases that hold any row and to recent ones."""
    with tempfile.TemporaryFile() as scratch:
        spool = TokenSpool(batches, scratch)
        charge = terms.charge(spool.columns)
        with account.locked():
            account.require_unit(spool.names.users is not None)
            if account.summary.earlier is not None:
                from tf_labelguard.migrations._releases import name_columns

                name_columns(account, spool, terms)
            plan = _Plan(account, spool, charge, cap)
            if plan.shares.any():
                plan.release()
            account.sync()
            charges = account.summary.charges
    alike = [number for number, each in enumerate(charges) if each.setting == charge.setting]
    if not alike:
        raise InputError(f"No row has a weight of at least 1/{GRID}, so none was counted. Scale the weights.")
    # Later releases are left out, so that a resumed run gets the soft labels that it began with.
    recent = alike[: alike.index(max(plan.holders, default=alike[-1])) + 1][-RECENT_RELEASES:]
    numbers = sorted({*plan.holders, *recent})
    releases = [CountRelease(account.store.folder, charges[number].release) for number in numbers]
    return Labeller(releases, np.concatenate(plan.moved))


class Pool:
    """Pooled labels under one key, for rows that do not fit in memory.

    Args:
        key_file, account_dir: As for `LabelDP`. Releases are charged to the key's account, and kept there.
    """

    def __init__(self, key_file: PathLike, account_dir: PathLike | None = None) -> None:
        if key_file is None:
            raise InputError(NEEDS_IDS)
        self._key_file, self._account_dir = key_file, account_dir

    def soft_labeller(
        self,
        batches: Iterable[tuple[Any, ...]],
        *,
        sum_kl: float,
        max_epsilon: float | None = None,
        task: str = "label",
        revision: int = 0,
    ) -> SoftLabeller:
        """Releases what is new in `batches`, and returns a function from groups to soft labels.

        `batches` gives `(groups, labels, ids)` or `(groups, labels, ids, users)`, and is read once. The rest
        is as for `pool_labels`. The function sees no IDs, so it labels a row by the tokens that it is given.
        """
        terms = Terms(sum_kl, str(task), revision)
        cap = cap_for(terms.cost, max_epsilon)
        named = (
            (groups, labels, dict(zip(("ids", "users"), rest, strict=False)))
            for groups, labels, *rest in batches
        )
        return release_and_fit(open_account(self._key_file, self._account_dir), named, terms, cap).by_tokens


def pool_labels(
    groups: Any,
    labels: Any,
    *,
    sum_kl: float,
    ids: Any = None,
    key_file: PathLike | None = None,
    users: Any = None,
    account_dir: PathLike | None = None,
    max_epsilon: float | None = None,
    task: str = "label",
    revision: int = 0,
) -> np.ndarray:
    """Private soft labels for any pipeline, from noisy counts of the positives in each group.

    Returns one float32 for each row. Train on these in place of the true labels.

    Args:
        groups: A dict of columns, or a [rows, columns] matrix, of numbers or text.
        labels: 0 or 1 for each row.
        sum_kl: The leak of one release. No attack passes AUC 0.731 at 0.758, or 0.60 at 0.128.
        ids: Each example's ID. Required. An example is counted once, with its first label and tokens.
        key_file: Required too. It and the rest are as for `PooledLabels`.
        users: Each row's user. The guarantee is then for all of a user's labels.

    Example:
        ads, orders = np.arange(2000) % 10, [f"order-{number}" for number in range(2000)]
        soft = lg.pool_labels({"ad": ads}, ads < 2, sum_kl=0.758, ids=orders, key_file="labels.key")
        assert soft[ads < 2].mean() > soft[ads >= 2].mean()
    """
    if ids is None or key_file is None:
        raise InputError(NEEDS_IDS)
    terms, columns = Terms(sum_kl, str(task), revision), token_columns(groups)
    cap, names = cap_for(terms.cost, max_epsilon), {"id_numbers": id_numbers(ids), "users": users}
    labeller = release_and_fit(open_account(key_file, account_dir), [(columns, labels, names)], terms, cap)
    return labeller(columns, names)
