"""From a file, folder or glob to plain copies of the files that hold one table.

DuckDB reads a path as a glob or a URL, and does not report every damaged gzip stream. So it only ever sees
a name of ours in a private folder: a link for Parquet, and for text a checked UTF-8 copy with \\n line ends.
"""

import glob
import gzip
import io
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from tf_labelguard._base._errors import InputError
from tf_labelguard.tabular._table import listing

_WILDCARD = re.compile(r"[*?\[]")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_CHUNK = 1 << 20
_SPACES_ONLY = re.compile(r"^ +$", re.MULTILINE)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Excel workbook",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"BZh91AY": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"ARROW1\0": "a Feather or Arrow file",
    b"FEA1\0": "a Feather file",
    b"\xff\xff\xff\xff": "an Arrow stream",
    b"Obj\x01": "an Avro file",
    b"SQLite format 3": "an SQLite database",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    **{bytes([0x80, protocol]): "a Python pickle" for protocol in range(2, 6)},
    b'{"': "JSON",
    b'[{"': "JSON",
}
_CURE = "Give a CSV or TSV file, plain or gzipped, or a Parquet file."
_MARKS = {b"\xff\xfe\0\0": "utf-32", b"\0\0\xfe\xff": "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}


class Part(NamedTuple):
    path: Path
    copy: Path  # A .parquet or a .csv, in a folder named by the part's index.
    partitions: dict[str, str]  # From its `key=value` folders.


def stage_parts(path: Path, folder: Path, notes: list[str]) -> list[Part]:
    """The parts that hold data, with their copies in `folder`. A name that exists is never a pattern."""
    if not os.path.isdir(path) and (os.path.lexists(path) or not _WILDCARD.search(str(path))):
        if not (copy := _plain_copy(path, folder / "0")):
            raise InputError(f"{path} is empty. Give a file with a header and at least one row.")
        return [Part(path, copy, {})]
    root, files = _find_files(path)
    parts: list[Part] = []
    for file in files:
        if file.is_file() and (copy := _plain_copy(file, folder / str(len(parts)))):
            parts.append(Part(file, copy, _partitions(file.relative_to(root))))
            if parts[-1].partitions.keys() != parts[0].partitions.keys():
                keys = [listing(part.partitions) or "nothing" for part in (parts[-1], parts[0])]
                raise InputError(
                    f"The parts disagree: {file} is partitioned by {keys[0]}, and {parts[0].path} by "
                    f"{keys[1]}. Move one, or choose the parts with a pattern such as 'log/day=*'."
                )
    if not parts:
        raise InputError(f"{path} holds no file with data. Give a folder of CSV or Parquet parts.")
    skipped = f", and skipped {len(files) - len(parts):,} empty one(s)" if len(files) > len(parts) else ""
    notes.append(f"Read {len(parts):,} part(s){skipped}.")
    return parts


def _find_files(path: Path) -> tuple[Path, list[Path]]:
    """The folder below which partitions count, and the files in the order of their names, 9 before 10."""
    root, matches = path, [path]
    if not os.path.isdir(path):
        fixed = next(index for index, name in enumerate(path.parts) if _WILDCARD.search(name))
        root, pattern = Path(*path.parts[:fixed]), os.path.join(*path.parts[fixed:])
        names = glob.glob(pattern, root_dir=root, recursive=True)
        matches = [root / name for name in names if not any(map(_is_hidden, Path(name).parts))]
        if not matches:
            raise InputError(f"{path} does not exist, and as a pattern it matches no file. Check the path.")
    _refuse_versioned_table(root)
    return root, sorted({file for match in matches for file in _files_in(match)}, key=_natural_order)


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


def _plain_copy(path: Path, folder: Path) -> Path | None:
    """None for blank text: a writer with no rows may leave a gzip header, a byte order mark or a line end."""
    try:
        folder.mkdir(exist_ok=True)
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            head = stream.peek(16)
            if not head.startswith(b"PAR1\x15"):
                with io.TextIOWrapper(stream, _encoding(path, head)) as text:
                    return _copy_text(path, text, folder / "table.csv")
            copy = folder / "table.parquet"
            if stream is file and path.is_file():
                copy.symlink_to(path.resolve())
            else:
                with copy.open("wb") as target:
                    shutil.copyfileobj(stream, target)
            return copy
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. Give the path of a local file.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{path} is a truncated or damaged gzip file. Copy or export it again.") from None
    except UnicodeError:
        raise InputError(
            f"{path} is not UTF-8 text. Save it as UTF-8, or convert its encoding, for example with "
            "`iconv -f cp1252 -t utf-8`."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Check its permissions, and that TMPDIR has room for it."
        ) from None


def _encoding(path: Path, head: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, by the byte order mark. Refuses what is not text."""
    for magic, description in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise InputError(f"{path} is {description}. {_CURE}")
    if head.startswith(b"ORC") and b"\0" in head:  # Text may start with these letters too.
        raise InputError(f"{path} is an ORC file. {_CURE}")
    return next((name for mark, name in _MARKS.items() if head.startswith(mark)), "utf-8-sig")


def _copy_text(path: Path, text: io.TextIOWrapper, copy: Path) -> Path | None:
    is_blank = True
    with copy.open("w", encoding="utf-8", newline="") as target:
        while chunk := text.read(_CHUNK) + text.readline():
            if "\0" in chunk:
                raise InputError(f"{path} holds NUL bytes: it is binary, padded, or not UTF-8 text. {_CURE}")
            is_blank &= chunk.isspace()
            lines = chunk if chunk.endswith("\n") else chunk + "\n"
            target.write(_SPACES_ONLY.sub("", lines) if " \n" in lines else lines)
    return None if is_blank else copy
