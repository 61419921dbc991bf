"""From a file, folder or glob to the files that hold one table, and their `key=value` folders."""

import codecs
import glob
import gzip
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular._table import listing

_WILDCARD = re.compile(r"[*?\[]")
_LARGEST_BLANK_PART = 1024
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


class Part(NamedTuple):
    path: Path
    partitions: dict[str, str]


def find_parts(path: Path, notes: list[str]) -> list[Part]:
    """A name that exists is never a pattern. Parts come in the order of their names, 9 before 10."""
    if os.path.isdir(path):
        root, matches = path, [path]
    elif os.path.lexists(path) or not _WILDCARD.search(str(path)):
        return [Part(path, {})]
    else:
        fixed = next(index for index, name in enumerate(path.parts) if _WILDCARD.search(name))
        root, pattern = Path(*path.parts[:fixed]), os.path.join(*path.parts[fixed:])
        names = glob.glob(pattern, root_dir=root, recursive=True)
        matches = [root / name for name in names if not any(map(_is_hidden, Path(name).parts))]
        if not matches:
            raise InputError(f"{path} does not exist, and as a pattern it matches no file. Check the path.")
    _refuse_versioned_table(root)
    files = sorted({file for match in matches for file in _files_in(match)}, key=_natural_order)
    parts = [Part(file, _partitions(file.relative_to(root))) for file in files if _has_data(file)]
    if not parts:
        raise InputError(f"{path} holds no file with data. Give a folder of CSV or Parquet parts.")
    for part in parts:
        if part.partitions.keys() != parts[0].partitions.keys():
            keys = [listing(each.partitions) or "nothing" for each in (part, parts[0])]
            raise InputError(
                f"The parts disagree: {part.path} is partitioned by {keys[0]}, and {parts[0].path} by "
                f"{keys[1]}. Move one, or choose the parts with a pattern such as 'log/day=*'."
            )
    empty = len(files) - len(parts)
    notes.append(
        f"Read {len(parts):,} part(s)" + (f", and skipped {empty:,} empty one(s)." if empty else ".")
    )
    return parts


def _has_data(file: Path) -> bool:
    """A writer with no rows may still leave a gzip header, a byte order mark or a line end."""
    if not 0 < (size := file.stat().st_size) <= _LARGEST_BLANK_PART:
        return size > 0
    try:
        data = file.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error):
        return True  # Reading it names the fault.
    return bool(data.removeprefix(codecs.BOM_UTF8).strip())


def _is_hidden(name: str) -> bool:
    """Spark and Hadoop give such names to markers, checksums and unfinished work."""
    return name.startswith((".", "_")) and "=" not in name


def _files_in(path: Path) -> Iterator[Path]:
    try:
        if not path.is_dir():
            path.stat()  # Reports a broken link.
            yield path
            return
        _refuse_versioned_table(path)
        children = [child for child in path.iterdir() if not _is_hidden(child.name)]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Mend it, or move it away.") from None
    for child in children:
        yield from _files_in(child)


def _refuse_versioned_table(folder: Path) -> None:
    if any(os.path.isdir(folder / log) for log in ("_delta_log", ".hoodie")):
        raise InputError(
            f"{folder} is a Delta or Hudi table, whose files also hold deleted and replaced rows. "
            "Export its current rows as plain Parquet."
        )


def _natural_order(path: Path) -> tuple[list[int | str], Path]:
    pieces = re.split(r"([0-9]+)", str(path))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path


def _partitions(relative: Path) -> dict[str, str]:
    pairs = (name.split("=", 1) for name in relative.parent.parts if "=" in name[1:])
    return {unquote(key): "" if value == _NO_VALUE else unquote(value) for key, value in pairs}
