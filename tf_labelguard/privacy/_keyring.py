"""Where a guard's secret comes from, and where its account is kept."""

import errno
import os
import secrets
import shutil
import tempfile
import warnings
import weakref
from pathlib import Path

from tf_labelguard._base._errors import InputError
from tf_labelguard.ops._keys import seeded_words
from tf_labelguard.privacy import _key_file
from tf_labelguard.privacy._account import Account, open_lock, was_begun
from tf_labelguard.privacy._randomizer import fingerprint

OTHER_KEY = (
    "This model was trained with another key, and a new key would randomise every label afresh. "
    "Set key_file to the original file, on every worker."
)
_READ_ONLY = (errno.EROFS, errno.EACCES, errno.EPERM)
_IN_MEMORY = (
    "No folder could hold the account, so other runs with this key are not counted, and a label that "
    "changed between runs can show."
)
_BEGUN_LATE = (
    "The account was begun after its key was made, so earlier runs with this key count only as far as "
    "loaded weights hold them, and a label that changed since can show."
)
# Guards of one process that share a key share its tables too.
_accounts: "weakref.WeakValueDictionary[tuple[Path, int], Account]" = weakref.WeakValueDictionary()


class Keyring:
    """With neither a file nor a seed, the secret lasts as long as this object."""

    def __init__(
        self,
        key_file: str | os.PathLike[str] | None = None,
        account_dir: str | os.PathLike[str] | None = None,
        seed: int | None = None,
    ) -> None:
        if key_file is not None and seed is not None:
            raise ValueError("seed stands in for key_file. Give only one of them.")
        if account_dir is not None and key_file is None:
            raise ValueError("account_dir says where a key's account is kept. Give key_file too.")
        self.key_file = None if key_file is None else os.path.abspath(key_file)
        self.account_dir = None if account_dir is None else os.path.abspath(account_dir)
        self.seed = seed
        self._passing_secret = secrets.token_bytes(32)
        self._opened: dict[tuple[str, int], Account] = {}

    @property
    def lasts(self) -> bool:
        """Whether another process can have the same secret."""
        return self.key_file is not None or self.seed is not None

    def secret(self, known: int = 0) -> bytes:
        """`known` is the fingerprint of the key that the model was trained with, or 0."""
        if self.seed is not None:
            return seeded_words(self.seed, replica=0).tobytes()
        if self.key_file is None:
            return self._passing_secret
        if not known and not os.path.exists(self.key_file) and Path(self.key_file).parent.is_dir():
            _can_hold_account(self._beside(self.key_file))  # First, so that a key with none has lost it.
        secret = _key_file.load(os.fspath(self.key_file), may_create=not known)
        if known and known != fingerprint(secret):
            raise ValueError(OTHER_KEY)
        return secret

    def account(self, secret: bytes) -> Account | None:
        """The account that goes with the key file, or None without one."""
        if self.key_file is None:
            return None
        place = os.fspath(self.key_file), fingerprint(secret)
        if place not in self._opened:
            self._opened[place] = self._open(*place)
        return self._opened[place]

    def _beside(self, key_file: str) -> Path:
        return Path(self.account_dir or f"{os.path.realpath(key_file)}.account")

    def _open(self, key_file: str, key_print: int) -> Account:
        beside = self._beside(key_file)
        state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
        spare = state / "tf_labelguard" / f"{key_print:x}.account"
        begun = [folder for folder in (beside, spare) if was_begun(folder)]
        if _can_hold_account(beside):
            folder = beside
        elif self.account_dir is not None:
            raise InputError(f"account_dir, {beside}, is read-only. Name a folder that can be written.")
        elif _can_hold_account(spare, start_from=beside):
            folder = spare
            warnings.warn(
                f"The folder of {key_file} is read-only, so its account is kept in {spare}. Keep that "
                "folder as you keep the key, or name a lasting one with account_dir=.",
                stacklevel=2,
            )
        else:
            warnings.warn(f"{_IN_MEMORY} Name a lasting folder with account_dir=.", stacklevel=2)
            (account := Account()).note(_IN_MEMORY)
            return account
        account = _accounts.setdefault((folder, key_print), Account(folder))
        if beside not in begun and folder not in begun:
            account.note(_BEGUN_LATE)
            warnings.warn(
                f"{key_file} had no account in {folder}. {_BEGUN_LATE} If the key has one elsewhere, stop "
                "and put that folder here.",
                stacklevel=2,
            )
        return account


def _can_hold_account(folder: Path, start_from: Path | None = None) -> bool:
    try:
        if start_from is not None and start_from.is_dir() and not folder.exists():
            folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            draft = Path(tempfile.mkdtemp(dir=folder.parent))
            for file in start_from.iterdir():
                shutil.copyfile(file, draft / file.name)
            draft.rename(folder)
        open_lock(folder).close()
    except OSError as error:
        if error.errno not in _READ_ONLY:
            raise InputError(
                f"Cannot keep the privacy account in {folder}: {error.strerror}. Mend that, and go on with "
                "the same key."
            ) from None
        return False
    return True
