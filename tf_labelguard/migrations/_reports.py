"""Keeps the reports of a key whose account was of format 1.

That format drew under the ID itself in process, and under its hash over the network. Such a key goes on
drawing so, and each report that is drawn or found again is recorded under the one form of its ID.
"""

import functools
import io
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from tf_labelguard._base._errors import InputError
from tf_labelguard.privacy._account import Account, store_in
from tf_labelguard.privacy._cost import Cost
from tf_labelguard.privacy._key import digest
from tf_labelguard.privacy._randomized_response import Mechanism
from tf_labelguard.privacy._rows import Rows

_HEADER = struct.Struct("<8sIIQ")  # A magic word, the format, and the CRC-32 and count of synced entries.
_WHOLE_NUMBER = re.compile(rb"\s*(0|-?[1-9][0-9]{0,19})(?:\.0*)?\s*")
_PSEUDONYM_TAG = -1


def earlier_reports(
    account: Account, mechanism: Mechanism, labels: np.ndarray, rows: Rows, look: int
) -> tuple[np.ndarray, np.ndarray, Cost]:
    """The rows' packed reports, which of them are new, and what they cost."""
    earlier, name = account.summary.earlier or {}, _charge_name(account, mechanism, look)
    draw_ids, names = (rows.ids, rows.ids) if rows.given_ids is None else _old_numbers(rows.given_ids)

    def pseudonyms(numbers: np.ndarray) -> np.ndarray:
        tags = np.full(len(numbers), _PSEUDONYM_TAG)
        return account.key.draws(f"draws/{mechanism.identity}", numbers, tags)

    for file in earlier["first_labels"] if look == 0 else ():
        table = np.load(io.BytesIO(account.store.read(file)))
        labels = mechanism.unpack(_first_codes(table, pseudonyms(draw_ids), mechanism.pack(labels)))
    codes = mechanism.pack(mechanism.randomize(account, labels, draw_ids, look))
    is_new = np.ones(len(labels), bool)
    if len(entries := _entries(account, name)):
        mask = 2**mechanism.report_bits - 1
        for numbers in (rows.ids, names):
            wanted = pseudonyms(numbers)[:, 0] & ~mask | 2**62
            found = entries[np.searchsorted(entries, wanted).clip(max=len(entries) - 1)]
            is_found = found & ~mask == wanted
            codes, is_new = np.where(is_found, found & mask, codes), is_new & ~is_found
        if rows.given_ids is None and not earlier["served"]:
            if is_new.all():
                raise InputError(
                    "Version 0.1 used this key, and recorded its reports in a form that a party cannot "
                    "match, so an example could be reported twice. Start a new key for later examples."
                )
            account.update(earlier={**earlier, "served": True})
    return codes, is_new, Cost() if name in earlier["paid"] else Cost(mechanism.epsilon)


def earlier_count(account: Account, mechanism: Mechanism, look: int) -> int:
    return len(_entries(account, _charge_name(account, mechanism, look)))


def keep_first_labels(account: Account, table: np.ndarray) -> None:
    """Stores the table that a layer of the first release held in its weights."""
    with account.locked():
        earlier, name = account.summary.earlier, f"{digest(table.tobytes()):x}.first-labels"
        if earlier is not None and name not in earlier["first_labels"]:
            np.save(buffer := io.BytesIO(), table)
            account.store.write(name, [buffer.getvalue()])
            account.update(earlier={**earlier, "first_labels": [*earlier["first_labels"], name]})


def _charge_name(account: Account, mechanism: Mechanism, look: int) -> str:
    return f"{account.summary.key:x}-{digest(mechanism.identity, True):x}-{look}"


def _old_numbers(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers that keyed the draws, and those that named the examples. They differ for text."""
    if ids.dtype.kind in "iu":
        return ids.astype(np.int64), ids.astype(np.int64)
    import tensorflow as tf

    hashes = tf.fingerprint(ids).numpy().view(np.uint64)[:, 0]
    wholes = map(_WHOLE_NUMBER.fullmatch, ids)
    names = [int(whole[1]) % 2**64 if whole else hashed for whole, hashed in zip(wholes, hashes, strict=True)]
    return hashes, np.array(names, np.uint64)


def _entries(account: Account, name: str) -> np.ndarray:
    """The first reports of an old charge, or none if it had no file of them."""
    if name not in (account.summary.earlier or {})["reports"]:
        return np.empty(0, np.int64)
    path = account.store.folder / f"{name}.reports"
    if not path.exists():
        raise account.store.damage(path.name, "missing")
    return _sorted_entries(path, path.stat().st_ctime_ns)


@functools.lru_cache(maxsize=8)
def _sorted_entries(path: Path, changed_at: int) -> np.ndarray:
    """An entry is the top bits of an ID's pseudonym, and below them its report."""
    with path.open("rb") as file:
        magic, _, checksum, count = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size))
        entries = np.fromfile(file, "<i8")
    if magic != b"LGREPORT" or count > len(entries) or zlib.crc32(entries[:count].data) != checksum:
        raise store_in(path.parent).damage(path.name, "damaged: its checksum does not match")
    entries.sort()
    return entries


def _first_codes(table: np.ndarray, pseudonyms: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """`codes`, each replaced by the first that the table's buckets hold for its ID.

    An entry is 36 bits of the pseudonym, 20 bits of labels masked by further bits of it, and 7 unused bits.
    """
    held, name_bits = table[pseudonyms[:, 0] % (len(table) - 1)], -(2**27)
    same = (held != 0) & (held & name_bits == pseudonyms[:, 1:] & name_bits)
    first = held[np.arange(len(held)), same.argmax(axis=1)]
    return np.where(same.any(axis=1), (first // 2**7 - pseudonyms[:, 1] % 2**20) % 2**20, codes)
