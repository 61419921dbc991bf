"""From the user's path to a plain file that DuckDB can be given.

DuckDB reads a path as a glob or a URL, and does not report every damaged gzip stream. So it only ever sees
a name of ours in a private folder: a link for Parquet, and for text a checked UTF-8 copy with \\n line ends.
"""

import codecs
import gzip
import io
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

from tf_labelguard._base._errors import InputError

_CHUNK = 1 << 20
_SPACES_ONLY = re.compile(r"^ +$", re.MULTILINE)
_ENCODINGS = {  # UTF-32 first: its little-endian mark starts like UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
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


def stage(path: Path, folder: Path, notes: list[str]) -> Path:
    """Makes `folder`, and returns a file in it with the contents of `path`: a .parquet or a .csv."""
    try:
        folder.mkdir()
        with path.open("rb") as file:
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            stream: Any = gzip.GzipFile(fileobj=file) if zipped else file
            head = stream.peek(16)
            if head.startswith(b"PAR1\x15"):
                staged = folder / "table.parquet"
                if path.is_file() and not zipped:
                    staged.symlink_to(path.resolve())
                else:
                    with staged.open("wb") as copy:
                        shutil.copyfileobj(stream, copy)
                return staged
            for magic, description in _OTHER_FORMATS.items():
                if head.startswith(magic):
                    raise InputError(f"{path} is {description}. {_CURE}")
            if head.startswith(b"ORC") and b"\0" in head:  # Text may start with these letters too.
                raise InputError(f"{path} is an ORC file. {_CURE}")
            encoding = next((name for mark, name in _ENCODINGS.items() if head.startswith(mark)), None)
            if encoding:
                notes.append(f"The text is {encoding.upper()}.")
            with io.TextIOWrapper(stream, encoding or "utf-8-sig") as text:
                return _copy_text(path, text, folder / "table.csv")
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


def _copy_text(path: Path, text: io.TextIOWrapper, staged: Path) -> Path:
    with staged.open("w", encoding="utf-8", newline="") as copy:
        while chunk := text.read(_CHUNK) + text.readline():
            if "\0" in chunk:
                raise InputError(f"{path} holds NUL bytes: it is binary, or not UTF-8 text. {_CURE}")
            lines = chunk if chunk.endswith("\n") else chunk + "\n"
            copy.write(_SPACES_ONLY.sub("", lines) if " \n" in lines else lines)
    return staged
