"""What each example or user has been charged for, and the check that one more charge stays under the cap.

An owner's entries in the ledger form a chain: the name of its nth is a secret pseudonym of the owner and n.
"""

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard.privacy import _entries
from tf_labelguard.privacy._account import SUMMARY, Account
from tf_labelguard.privacy._cost import Cost, is_within

EXAMPLES, USERS = "examples", "users"


class History:
    """The past of some owners, with a row for each.

    Attributes:
        kind: `EXAMPLES` or `USERS`.
        length: How many entries it has. For an example, only up to its entry under the setting.
        times: How many of those are under the setting that was asked about.
        value: The last of those, or 0.
        cost: Its epsilon and sumKL.
    """

    def __init__(self, account: Account, kind: str, owners: np.ndarray, setting: str) -> None:
        self.account, self.kind, self._owners = account, kind, owners
        count, charges = len(owners), account.summary.charges
        self.length, self.times = np.zeros((2, count), np.int64)
        self.value, self.cost = np.zeros(count, np.uint64), np.zeros((count, 2))
        rows = np.arange(count)
        while len(rows):
            values = account.ledger.find(self.next_names(rows))
            rows, values = rows[values != 0], values[values != 0]
            if not len(rows):
                break
            numbers = _entries.charges_of(values)
            if numbers.max() >= len(charges):
                raise account.store.damage(SUMMARY, "older than the rest of the account")
            matches = np.array([charge.setting == setting for charge in charges])[numbers]
            self.length[rows] += 1
            self.times[rows] += matches
            self.value[rows[matches]] = values[matches]
            if kind == EXAMPLES:  # One that is reported already needs no more.
                rows, values, numbers = rows[~matches], values[~matches], numbers[~matches]
            pays = values & _entries.PAYS != 0
            self.cost[rows[pays]] += np.array([charge.cost for charge in charges])[numbers[pays]]

    def next_names(self, rows: np.ndarray, skip: np.ndarray | int = 0) -> np.ndarray:
        draws = self.account.key.draws(f"names/{self.kind}", self._owners[rows], self.length[rows] + skip)
        return np.ascontiguousarray(draws[:, 0]).view(np.uint64)

    def can_afford(self, rows: np.ndarray, cost: Cost, cap: float) -> np.ndarray:
        totals, places = self._totals(rows, cost)
        return np.array([is_within(self._epsilon(total), cap) for total in totals], bool)[places]

    def spent_after(self, rows: np.ndarray, cost: Cost, cap: float) -> list[Cost]:
        """What the account will have spent once these owners pay `cost`. Refuses if that passes the cap."""
        totals, _ = self._totals(rows, cost)
        if not is_within(needed := max(map(self._epsilon, totals), default=0.0), cap):
            raise InputError(
                f"Some of these {self.kind} would then have spent an epsilon of {needed:.4g}, which is over "
                f"max_epsilon={cap:.4g}, so nothing is sent. Each new strength, task, revision, look or set "
                "of groups is charged again, as is all after a lost account. Keep the earlier settings, or "
                "raise `max_epsilon`."
            )
        return self.account.spent_with(totals)

    def _totals(self, rows: np.ndarray, cost: Cost) -> tuple[list[Cost], np.ndarray]:
        """The distinct costs after paying, and which of them is each row's."""
        before = self.cost[rows]
        if not before.any():
            return [cost] if len(rows) else [], np.zeros(len(rows), np.intp)
        pairs, places = np.unique(before.view(np.complex128)[:, 0], return_inverse=True)
        return [cost.plus(Cost(pair.real, pair.imag)) for pair in pairs.tolist()], places

    def _epsilon(self, total: Cost) -> float:
        return self.account.summary.carried_cost.plus(total).bounds().epsilon


def ranks_among_equals(values: np.ndarray) -> np.ndarray:
    """For each value, how many equal ones come before it."""
    order, ranks = np.argsort(values, kind="stable"), np.empty(len(values), np.int64)
    ordered = values[order]
    ranks[order] = np.arange(len(values)) - np.searchsorted(ordered, ordered)
    return ranks
