"""Pooled labels under a key's account."""

import os
from typing import Any

import numpy as np

from tf_labelguard import pooling
from tf_labelguard.privacy._account import Account, Cost
from tf_labelguard.privacy._keyring import Keyring


def open_pool(account: Account, cap: float | None = None) -> pooling.Pool:
    """Its releases lie in the account's folder, and are charged to it. `cap` limits the total epsilon."""

    def charge(name: str, sum_kl: float) -> None:
        account.pay(name, Cost(sum_kl=sum_kl), cap)

    return pooling.Pool(None if account.folder is None else account.folder / "pooled", charge)


def pool_labels(
    groups: Any,
    labels: Any,
    *,
    sum_kl: float,
    ids: Any = None,
    key_file: str | os.PathLike[str] | None = None,
    account_dir: str | os.PathLike[str] | None = None,
    revision: int = 0,
    first_label_stands: bool = False,
    seed: int | None = None,
) -> np.ndarray:
    """Private soft labels for any pipeline, from noisy counts of the positives in each group.

    Returns one float32 for each row. Train on these in place of the true labels.

    Args:
        groups: A dict of columns, or a [rows, columns] matrix, of numbers or text.
        labels: 0 or 1 for each row.
        sum_kl: The leak of one release. No attack passes AUC 0.731 at 0.758, or 0.60 at 0.128.
        ids: Each example's ID. A repeated ID is counted once.
        key_file, account_dir: As for `LabelDP`. The release is charged to this key's account, kept there,
            and reused. Without a key, every call spends `sum_kl` again.
        revision, first_label_stands: As for `PooledLabels`.
        seed: Makes the noise predictable, so only for tests.

    Example:
        ads = np.arange(2000) % 10
        soft = lg.pool_labels({"ad": ads}, ads < 2, sum_kl=0.758, key_file="labels.key")
        assert soft[ads < 2].mean() > soft[ads >= 2].mean()
    """
    keyring = Keyring(key_file, account_dir, seed)
    account = None if key_file is None else keyring.account(keyring.secret())
    return pooling.pool_labels(
        groups,
        labels,
        sum_kl=sum_kl,
        ids=ids,
        revision=revision,
        first_label_stands=first_label_stands,
        seed=seed,
        pool=None if account is None else open_pool(account),
    )
