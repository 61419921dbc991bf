"""Finds a key's account, and is the only place where a key or an account is made."""

import contextlib
import hashlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import create_secret, locked, sync_folder, writing
from tf_labelguard.privacy._account import SUMMARY, Account, Mark, MarkFile, store_in, write_empty_account
from tf_labelguard.privacy._cost import Cost
from tf_labelguard.privacy._key import Key, read_key

PathLike = str | os.PathLike[str]
_NO_MARK = Mark()


def open_account(key_file: PathLike, account_dir: PathLike | None = None, mark: Mark = _NO_MARK) -> Account:
    """Makes the key and its account if neither exists. `mark` is that of the model or run that asks."""
    from tf_labelguard.migrations._account import upgrade

    path, folder = _places(key_file, account_dir)
    if not path.exists():
        if mark.key:
            raise _missing_key(path)
        _create(Key(), path, folder)
    key = read_key(path)
    upgrade(key, path, folder, mark)
    account = Account(key, folder, MarkFile(path))
    with account.locked():
        account.require(mark)
    return account


def _create(key: Key, path: Path, folder: Path) -> None:
    """The account comes first, so that a key without one has lost it."""
    if not path.parent.is_dir():
        raise InputError(f"Cannot write the key {path}: its folder does not exist. Create that.")
    make_folder(folder)
    with locked(folder, wait=True):
        if path.exists():  # Another process was first.
            return
        store = store_in(folder)
        if store.has(SUMMARY) and store.document(SUMMARY).get("charges"):
            raise _missing_key(path)
        write_empty_account(key, folder)
        create_secret(path, key.as_text())


def start_account(
    key_file: PathLike, *, epsilon: float, sum_kl: float = 0.0, account_dir: PathLike | None = None
) -> None:
    """Gives a key whose account is lost a new one, or makes a key and an account ahead of training.

    The new account draws afresh, and charges every label with what was spent before. So to go on training,
    `max_epsilon` must allow for both.

    Args:
        key_file, account_dir: As for `LabelDP`. The account's folder must be empty or absent.
        epsilon, sum_kl: What the key has spent on label DP and on pooled labels. Give 0 only for a key that
            was never used. A higher figure in the file `<key_file>.mark` is taken instead.

    Example:
        lg.privacy.start_account("labels.key", epsilon=1)
        assert lg.LabelDP(epsilon=1, key_file="labels.key").spent_epsilon == 1
    """
    path, folder = _places(key_file, account_dir)
    given = Cost(_checks.number("epsilon", epsilon, zero=True), _checks.number("sum_kl", sum_kl, zero=True))
    make_folder(folder)
    with locked(folder, wait=True):
        if any(child.name != ".lock" for child in folder.iterdir()):
            raise InputError(f"{folder} is not empty. If that account cannot be used, move it away first.")
        if not path.exists():
            create_secret(path, Key().as_text())
        key = read_key(path)
        carried = {"a lost account": Cost(*map(max, given, MarkFile(path).read(key).cost))}
        write_empty_account(key, folder, salt=secrets.token_hex(16), carried=carried)
    open_account(path, folder).sync()


@contextlib.contextmanager
def throwaway_key(seed: int) -> Iterator[Path]:
    """A key file and an empty account, both deleted afterwards, for a trial whose gradients go to nobody."""
    with tempfile.TemporaryDirectory(prefix="labelguard-") as folder:
        yield create_throwaway_key(Path(folder) / "labels.key", seed)


def create_throwaway_key(path: Path, seed: int) -> Path:
    """The same seed gives the same noise."""
    secret = hashlib.sha256(b"throwaway/%d" % seed).digest()
    _create(Key(secret, is_throwaway=True), path, Path(f"{path}.account"))
    return path


def make_folder(folder: Path) -> None:
    nearest = next(place for place in (folder, *folder.parents) if place.exists())
    if not os.access(nearest, os.W_OK):
        raise InputError(
            f"The account cannot be kept in {folder}, which is read-only. Name a lasting folder with "
            "`account_dir`."
        )
    with writing(folder):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        sync_folder(folder.parent)


def _places(key_file: PathLike, account_dir: PathLike | None) -> tuple[Path, Path]:
    path = Path(os.path.realpath(key_file))
    folder = Path(account_dir or f"{path}.account").absolute()
    if account_dir is None and path.exists() and not os.access(path.parent, os.W_OK) and not folder.exists():
        make_folder(folder)  # It refuses, and says why.
    return path, folder


def _missing_key(path: Path) -> InputError:
    return InputError(
        f"The key file {path} is missing, and a new key would randomise every label afresh. Restore the "
        "file, or set key_file to where it is now. For other examples, name a new path."
    )
