"""Converts pooled releases of format 1, which listed their examples with their true labels."""

import hashlib
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tf_labelguard._base._ids import id_numbers
from tf_labelguard.migrations._account import read_document
from tf_labelguard.pooling._counting import TokenSpool
from tf_labelguard.pooling._noise import GRID
from tf_labelguard.pooling._pool import TOKEN_HASH, Terms
from tf_labelguard.pooling._release import TOKEN, CountRelease, Header
from tf_labelguard.pooling._tokens import row_hashes
from tf_labelguard.privacy import _entries
from tf_labelguard.privacy._account import Account, store_in
from tf_labelguard.privacy._cost import Cost
from tf_labelguard.privacy._history import EXAMPLES, History

_OLD_TOKEN = np.dtype([("token", "<i8"), ("rows", "<i8"), ("noisy", "<i8")])
_OLD_EXAMPLE = np.dtype([("id", "<i8"), ("tokens", "<u8"), ("label", "u1")])
_SAMPLED_ROWS = 2**20
_NO_IDS = np.empty(0, np.uint64)


def import_releases(account: Account, folder: Path, charged: dict[str, float]) -> None:
    """`charged` is the sumKL of the old account's charges, by name."""
    pool: dict[str, Any] = {"name": "", "releases": 0}
    unlisted = sum(charged.values())
    if not charged or folder.exists() or any(name.startswith("pooled-") for name in charged):
        pool = read_document(folder / "pool.json")
    count = max(pool["releases"], len([*folder.glob("[0-9]" * 6)]))
    stored = [read_document(folder / f"{number:06}" / "release.json") for number in range(count)]
    settings = [(each["columns"], each["sum_kl"], each["revision"]) for each in stored]
    replaced = {
        n for each, own in zip(stored, settings, strict=True) for n in each["replaces"] if settings[n] == own
    }
    with account.locked():
        if (name := f"releases of {pool['name']}") in account.summary.carried:
            return
        for number, header in enumerate(stored):
            unlisted += 0 if charged else header["charge"]
            if header["digests"] is None:  # One without IDs may hold any example, so all pay for it.
                _import_release(account, folder / f"{number:06}", header, number in replaced)
                unlisted -= header["charge"]
        account.update(carried={**account.summary.carried, name: Cost(sum_kl=round(max(unlisted, 0.0), 12))})
        account.sync()


def _import_release(account: Account, folder: Path, stored: dict[str, Any], is_replaced: bool) -> None:
    def read(name: str, dtype: np.dtype) -> np.ndarray:
        data = (folder / name).read_bytes() if (folder / name).exists() else b""
        if hashlib.sha256(data).hexdigest() != stored["files"][name]:
            raise store_in(folder).damage(name, "missing from the account, or damaged")
        return np.frombuffer(data, dtype)

    header = Header(*(stored[name] for name in ("columns", "rows", "sizes", "variances", "noisy_total")))
    tokens = read("tokens", _OLD_TOKEN).astype(TOKEN)
    rows = read("rows", np.dtype("<i4")).reshape(-1, len(header.columns))
    release = CountRelease.create(account.store.folder)
    release.write_rows([(rows, np.full(len(rows), GRID))])
    release.finish(tokens, header, _NO_IDS)
    charge = Terms(stored["sum_kl"], "label", stored["revision"]).charge(header.columns, release.name)
    if is_replaced:
        charge = charge._replace(setting=f"replaced/{release.name}")

    # An old number was the ID itself, signed or not, or else its hash. So it is entered as each.
    examples = read("examples", _OLD_EXAMPLE)
    old, number = np.ascontiguousarray(examples["id"]), len(account.summary.charges)
    forms = np.concatenate([old.view(np.uint64), id_numbers(old), id_numbers(old.view(np.uint64))])
    ids, places = np.unique(forms, return_index=True)
    past, everyone = History(account, EXAMPLES, ids, "no setting"), np.arange(len(ids))
    spent = past.spent_after(everyone, charge.cost, np.inf)
    account.update(charges=[*account.summary.charges, charge], spent=spent, by_user=False)
    payloads = examples["tokens"][places % len(old)] & TOKEN_HASH
    account.record(past.next_names(everyone), _entries.values_for(number, _entries.PAYS, payloads))


def name_columns(account: Account, spool: TokenSpool, terms: Terms) -> None:
    """Guards numbered their columns. Releases of such columns get the names of groups that prove the same."""
    numbered = sorted(map(str, range(len(spool.columns))))
    setting = terms.charge(numbered).setting
    if spool.columns == numbered or all(charge.setting != setting for charge in account.summary.charges):
        return
    is_sampled = np.arange(len(spool.weights)) < _SAMPLED_ROWS
    values = History(account, EXAMPLES, spool.names.ids[is_sampled], setting).value
    tokens = np.concatenate([records["tokens"] for records, _ in spool.batches(is_sampled)])[values != 0]
    for given in (spool.given_columns, spool.columns):
        names = [given[int(position)] for position in numbered]
        hashes = row_hashes(tokens[:, [spool.columns.index(name) for name in names]])
        if np.count_nonzero((hashes ^ values[values != 0]) & TOKEN_HASH == 0) > len(tokens) / 2:
            charges = account.summary.charges
            old = [charge.release for charge in charges if charge.setting == setting]
            renamed = {name: terms.charge(spool.columns, _renamed(account, name, names)) for name in old}
            account.update(charges=[renamed.get(charge.release, charge) for charge in charges])
            for name in old:
                shutil.rmtree(account.store.folder / name)
            return


def _renamed(account: Account, name: str, columns: list[str]) -> str:
    """A copy of the release whose columns have these names, and are in their order."""
    release, order = CountRelease(account.store.folder, name), np.argsort(columns).tolist()
    old, tokens = release.header, release.tokens()
    sizes = [old.sizes[k] for k in order]
    shift = np.cumsum([0, *sizes[:-1]]) - np.cumsum([0, *old.sizes])[order]
    variances = [*(old.variances[k] for k in order), old.variances[-1]]
    header = replace(old, columns=sorted(columns), sizes=sizes, variances=variances)
    copy = CountRelease.create(account.store.folder)
    copy.write_rows((places[:, order] + shift, weights * GRID) for places, weights in release.rows())
    copy.finish(np.concatenate([tokens[k] for k in order]), header, _NO_IDS)
    return copy.name
