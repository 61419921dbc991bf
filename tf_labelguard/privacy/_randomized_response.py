"""Label DP's reports: each example's is drawn, charged and stored here, once."""

import math
from collections.abc import Sequence

import numpy as np

from tf_labelguard._base import _checks
from tf_labelguard.privacy import _entries
from tf_labelguard.privacy._account import Account, Charge
from tf_labelguard.privacy._cost import Cost
from tf_labelguard.privacy._history import EXAMPLES, USERS, History, ranks_among_equals
from tf_labelguard.privacy._rows import IdCheck, Rows

_UNREPORTED = -1
_MOST_LOOKS = 256


def redraw_rate(epsilon: float, classes: int) -> float:
    """The chance that a label is replaced by a uniform draw, which may be the same label."""
    shrink = math.exp(-epsilon)
    return classes * shrink / (1 + (classes - 1) * shrink)


class Mechanism:
    """Everything that a draw depends on, apart from the key, the ID, the label and the look.

    Args:
        epsilon: For all columns together, and for all of a user's reports.
        outputs: Each begins with its number of label columns and the classes of each, as a `LabelTask` does.

    Attributes:
        classes: Of each label column.
        identity: Keys the draws, and names them in the account.
    """

    def __init__(
        self,
        epsilon: float,
        outputs: Sequence[tuple[int, ...]],
        task: str,
        revision: int,
        rows_per_user: int = 1,
        by_user: bool = False,
    ) -> None:
        self.rows_per_user = _checks.count("rows_per_user", rows_per_user)
        if self.rows_per_user > 1 and not by_user:
            raise ValueError("rows_per_user needs users=, which names each row's user.")
        self.epsilon, self.task = epsilon, str(task)
        self.revision = _checks.count("revision", revision, least=0)
        self.classes = [classes for columns, classes, *_ in outputs for _ in range(columns)]
        self.report_bits = (math.prod(self.classes) - 1).bit_length()
        if self.report_bits > _entries.PAYLOAD_BITS:
            raise ValueError(
                f"Label DP can report {_entries.PAYLOAD_BITS} binary labels a row, and these outputs need "
                f"{self.report_bits}. Guard fewer: each gets only its share of epsilon."
            )
        self._place_values = np.cumprod([1, *self.classes[:-1]])
        shapes = ",".join(f"{columns}x{classes}" for columns, classes, *_ in outputs)
        unit = f"{self.rows_per_user} a user/" if by_user else ""
        self.identity = f"{unit}{epsilon.hex()}/{shapes}/{self.revision}/{self.task}"

    def setting(self, look: int) -> str:
        return f"label-dp/{look}/{self.identity}"

    def pack(self, labels: np.ndarray) -> np.ndarray:
        """Each row's class numbers as one number."""
        return labels @ self._place_values

    def unpack(self, codes: np.ndarray) -> np.ndarray:
        return codes[:, None] // self._place_values % self.classes

    def randomize(self, account: Account, labels: np.ndarray, ids: np.ndarray, look: int) -> np.ndarray:
        """Draws for [rows, columns] class numbers. A draw's tag is its label, its column and its look."""
        epsilon = self.epsilon / self.rows_per_user / len(self.classes)
        purpose, reports = f"draws/{self.identity}{account.summary.salt}", np.empty_like(labels)
        for column, classes in enumerate(self.classes):
            draws = account.key.draws(purpose, ids, labels[:, column] + (column << 32) + (look << 54))
            # Rounded toward more noise.
            threshold = min(math.ceil(redraw_rate(epsilon, classes) * (1 + 1e-12) * 2**63), 2**63 - 1)
            reports[:, column] = np.where(draws[:, 0] <= threshold, draws[:, 1] % classes, labels[:, column])
        return reports


class Reporter:
    """Gives each example's first report."""

    def __init__(self, mechanism: Mechanism) -> None:
        self.mechanism, self._check = mechanism, IdCheck()
        self._has_samples = mechanism.report_bits <= _entries.REPORT_BITS

    def reports(
        self, account: Account, cap: float, labels: np.ndarray, rows: Rows, looks: np.ndarray | None = None
    ) -> np.ndarray:
        """For [rows, columns] class numbers. A user's rows beyond `rows_per_user` get -1.

        `cap` is the most epsilon that a label may have cost afterwards.
        """
        with account.locked():
            account.require_unit(rows.users is not None)
            if looks is None:
                return self._at_look(account, cap, labels, rows, 0)
            if not np.isin(looks, np.arange(_MOST_LOOKS)).all():
                raise ValueError(
                    f"A look must be a whole number from 0 to {_MOST_LOOKS - 1}: 0 first, then 1."
                )
            reports = np.empty_like(labels)
            for look in map(int, np.unique(looks)):
                (places,) = np.nonzero(looks == look)
                reports[places] = self._at_look(account, cap, labels[places], rows.take(places), look)
            return reports

    def _at_look(self, account: Account, cap: float, labels: np.ndarray, rows: Rows, look: int) -> np.ndarray:
        firsts, owners = rows.first_of_each_id()
        self._check.see_repeats(rows.samples, rows.samples[firsts[owners]])
        labels, rows = labels[firsts], rows.take(firsts)
        past = History(account, EXAMPLES, rows.ids, self.mechanism.setting(look))
        codes = _entries.payloads_of(past.value)
        if self._has_samples:
            self._check.see_earlier(rows, codes >> _entries.REPORT_BITS)
            codes &= 2**_entries.REPORT_BITS - 1
        (new,) = np.nonzero(past.value == 0)
        if len(new):
            codes[new] = self._report_new(past, cap, new, labels[new], rows.take(new), look)
        reports = self.mechanism.unpack(codes)
        reports[codes == _UNREPORTED] = _UNREPORTED
        return reports[owners]

    def _report_new(
        self, past: History, cap: float, new: np.ndarray, labels: np.ndarray, rows: Rows, look: int
    ) -> np.ndarray:
        """Draws, then pays, then records. A crash between any two of these has sent nothing."""
        account, mechanism = past.account, self.mechanism
        cost, is_example = Cost(mechanism.epsilon), np.ones(len(new), bool)
        if account.summary.earlier is None:
            codes = mechanism.pack(mechanism.randomize(account, labels, rows.ids, look))
        else:
            from tf_labelguard.migrations._reports import earlier_reports

            codes, is_example, cost = earlier_reports(account, mechanism, labels, rows, look)
        charge = Charge(mechanism.setting(look), cost, mechanism.task, mechanism.revision)
        payloads = codes | rows.samples << _entries.REPORT_BITS if self._has_samples else codes
        flags = is_example * _entries.IS_EXAMPLE

        if rows.users is None:
            number = self._pay(past, new, charge, cap)
            account.record(past.next_names(new), _entries.values_for(number, flags | _entries.PAYS, payloads))
            return codes

        users = History(account, USERS, rows.users, charge.setting)
        ranks = ranks_among_equals(rows.users)
        (kept,) = np.nonzero(users.times + ranks < mechanism.rows_per_user)
        if len(kept):
            pays = (users.times + ranks)[kept] == 0  # A user's first report pays for all.
            number = self._pay(users, kept[pays], charge, cap)
            of_users = _entries.values_for(number, pays * _entries.PAYS, np.zeros(len(kept)))
            of_examples = _entries.values_for(number, flags[kept], payloads[kept])
            names = [users.next_names(kept, ranks[kept]), past.next_names(new[kept])]
            account.record(np.concatenate(names), np.concatenate([of_users, of_examples]))
        kept_codes = np.full(len(new), _UNREPORTED)
        kept_codes[kept] = codes[kept]
        return kept_codes

    def _pay(self, payers: History, rows: np.ndarray, charge: Charge, cap: float) -> int:
        """Puts the charge on disk if the cap allows it for these payers, and returns its number."""
        account = payers.account
        spent, charges = account.summary.spent, account.summary.charges
        if any(charge.cost):
            spent = payers.spent_after(rows, charge.cost, cap)
        if charge not in charges:
            charges = account.charges_with(charge)
        if (spent, charges) != (account.summary.spent, account.summary.charges):
            account.update(spent=spent, charges=charges, by_user=payers.kind == USERS)
        return charges.index(charge)


def examples_by_look(account: Account, mechanism: Mechanism) -> tuple[int, ...]:
    with account.locked():
        counts = account.examples_by_charge()
        by_setting = {charge.setting: counts[number] for number, charge in enumerate(account.summary.charges)}
        by_look = [by_setting.get(mechanism.setting(look), 0) for look in range(_MOST_LOOKS)]
        if account.summary.earlier is not None:
            from tf_labelguard.migrations._reports import earlier_count

            by_look = [count + earlier_count(account, mechanism, look) for look, count in enumerate(by_look)]
    return tuple(np.trim_zeros(by_look, "b"))
