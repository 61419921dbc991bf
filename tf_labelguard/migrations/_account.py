"""Converts keys and account folders of format 1.

Such an account holds named charges, a file of first reports for each, and pooled releases. A key of the
first release has no account at all. `Summary.earlier` then holds:

    paid: The names of label DP's charges. Every label is taken to have spent them.
    reports: Those that have a file of first reports.
    first_labels: The files of first labels that were taken from stored weights.
    served: Whether its reports are known to be under hashed IDs.
"""

import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import create_secret, locked, sync_folder
from tf_labelguard.privacy._account import SUMMARY, Account, Mark, MarkFile, store_in, write_empty_account
from tf_labelguard.privacy._cost import Cost
from tf_labelguard.privacy._key import Key
from tf_labelguard.privacy._opening import PathLike, make_folder, open_account

FIRST_RELEASE = -1  # As a mark's stretch. That mark's `entries` is the setting that the weights had paid for.
REPORTS = "reports of format 1"


def upgrade(key: Key, key_file: Path, folder: Path, mark: Mark) -> None:
    """Does nothing to a key and an account of today's format."""
    if _is_old(folder) or (key.version == 1 and _never_had_an_account(key, key_file, folder, mark)):
        make_folder(folder)
        with locked(folder, wait=True):
            if _is_old(folder) or not (folder / SUMMARY).exists():
                _convert(key, key_file, folder)
    if not (folder / SUMMARY).exists():
        return
    for old in [*folder.glob("pooled/" + "[0-9]" * 6), *folder.glob("pooled/draft")]:
        shutil.rmtree(old, ignore_errors=True)  # They hold true labels.
    if key.version == 1 and os.access(key_file.parent, os.W_OK):  # So that a later loss of it is refused.
        with tempfile.TemporaryDirectory(dir=key_file.parent, prefix=f".{key_file.name}.") as spare:
            create_secret(Path(spare) / "key", key.as_text())
            shutil.copymode(key_file, Path(spare) / "key")
            os.replace(Path(spare) / "key", key_file)


def _is_old(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / SUMMARY).read_bytes())["format"] == 1)
    except (OSError, ValueError, KeyError, TypeError):
        return False  # The account says what is wrong.


def _never_had_an_account(key: Key, key_file: Path, folder: Path, mark: Mark) -> bool:
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    if not folder.exists() and (spare := state / "tf_labelguard" / f"{key.fingerprint:x}.account").exists():
        raise InputError(
            f"This key's account is in {spare}. Move it to a lasting folder, named by account_dir."
        )
    shows_one = (folder.exists() and any(folder.iterdir())) or MarkFile(key_file).read(key) != Mark()
    is_used_with_one = bool(mark.key) and mark.stretch != FIRST_RELEASE
    return os.access(key_file.parent, os.W_OK) and not shows_one and not is_used_with_one


def _convert(key: Key, key_file: Path, folder: Path) -> None:
    """Builds the new account apart. Its summary moves in last, so a crash leaves the old account whole."""
    stored = (
        read_document(folder / SUMMARY) if (folder / SUMMARY).exists() else {"charges": {}, "ledgers": []}
    )
    charges = {name: Cost(**cost) for name, cost in stored["charges"].items()}
    for name in stored["ledgers"]:
        if not (folder / f"{name}.reports").exists():
            raise store_in(folder).damage(f"{name}.reports", "missing")
    draft = folder / ".draft"
    shutil.rmtree(draft, ignore_errors=True)
    make_folder(draft)
    paid = [name for name, cost in charges.items() if cost.epsilon]
    carried = {REPORTS: Cost(sum(charges[name].epsilon for name in paid))}
    earlier = {"paid": paid, "reports": stored["ledgers"], "first_labels": [], "served": False}
    write_empty_account(key, draft, by_user=False if charges else None, carried=carried, earlier=earlier)
    if counted := {name: cost.sum_kl for name, cost in charges.items() if cost.sum_kl}:
        from tf_labelguard.migrations._releases import import_releases

        import_releases(Account(key, draft, MarkFile(draft / "key")), folder / "pooled", counted)
    for path in [*draft.glob("pooled/*"), *draft.glob("*.journal"), *draft.glob("*.sorted")]:
        (target := folder / path.relative_to(draft)).parent.mkdir(0o700, exist_ok=True)
        path.rename(target)
        sync_folder(target.parent)
    (draft / SUMMARY).replace(folder / SUMMARY)
    sync_folder(folder)
    shutil.rmtree(draft)


def read_document(path: Path) -> dict[str, Any]:
    """An account's own, or one of its pool, whose checksum covers only its "content"."""
    try:
        document = json.loads(path.read_bytes())
        checksum, content = document.pop("sha256"), document.get("content", document)
        if checksum == hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest():
            return dict(content)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    raise store_in(path.parent).damage(path.name, "missing from the account, or damaged")


def covers_old_mark(account: Account, mark: Mark) -> bool:
    """Weights of format 1 hold a total. Where no account ever held it, this one takes it over."""
    earlier = account.summary.earlier
    if not mark.key:  # They were trained with no key.
        account.carry(f"weights {mark.entries:x}", mark.cost)
    elif mark.stretch == FIRST_RELEASE and earlier is not None:
        name, carried = f"{mark.key:x}-{mark.entries:x}-0", account.summary.carried[REPORTS].epsilon
        if name not in earlier["paid"]:
            account.update(
                earlier={**earlier, "paid": [*earlier["paid"], name]},
                carried={**account.summary.carried, REPORTS: Cost(carried + mark.epsilon)},
                by_user=False,
            )
        account.carry(REPORTS, mark.cost)
    return account.summary.most.covers(mark.cost)


def was_served(key_file: PathLike, account_dir: PathLike | None = None) -> None:
    """Notes that a party's run of format 1 or 2 used this key, and so reported under hashed IDs."""
    with open_account(key_file, account_dir).locked() as account:
        if account.summary.earlier is not None:
            account.update(earlier={**account.summary.earlier, "served": True})


def import_pool(folder: PathLike, *, key_file: PathLike, account_dir: PathLike | None = None) -> None:
    """Takes the releases of a `pooling.Pool(folder)` of version 0.1 into a key's account, and charges it.

    The folder is left as it is. It holds true labels, so delete it afterwards.
    """
    from tf_labelguard.migrations._releases import import_releases

    import_releases(open_account(key_file, account_dir), Path(folder), {})
