"""Reads a .npz file of gradients without running anything in it."""

import os
import zipfile
from pathlib import Path

import numpy as np

from tf_labelguard._base._errors import InputError

REQUIRED = ("gradients", "labels")
OPTIONAL = ("clean", "embeddings", "ids", "canaries", "if_negative", "if_positive")

_SAVE = "Write it with numpy.savez(FILE, gradients=..., labels=...)."


def read_dump(path: str | os.PathLike[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The arrays that the attacks use, and the names of the others, which are not read."""
    if Path(path).exists() and not Path(path).is_file():
        raise InputError(f"Cannot read {path}: it is a folder, pipe or device. Name a .npz file.")
    try:
        archive = zipfile.ZipFile(path)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from error
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise InputError(f"{path} is not a .npz file, or is cut short. {_SAVE}") from error
    with archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        if missing := [name for name in REQUIRED if name not in members]:
            found = ", ".join(map(ascii, list(members)[:8])) or "nothing"
            raise InputError(f"{path} has no array named {' or '.join(missing)}; it holds {found}. {_SAVE}")
        used = [name for name in (*REQUIRED, *OPTIONAL) if name in members]
        arrays = {name: _read(archive, members[name], f"{name} in {path}") for name in used}
    return arrays, [name for name in members if name not in used]


def _read(archive: zipfile.ZipFile, member: str, where: str) -> np.ndarray:
    try:
        with archive.open(member) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
    except MemoryError as error:
        raise InputError(f"{where} does not fit in memory. Save fewer rows.") from error
    except Exception as error:  # Each decompressor, and NumPy's header parser, has errors of its own.
        if "allow_pickle" in str(error):
            raise InputError(
                f"{where} holds Python objects, which are never loaded because that can run code. "
                "Save it as numbers, or IDs with .astype(str)."
            ) from error
        raise InputError(f"{where} is damaged or is not a NumPy array. {_SAVE}") from error
    if array.dtype.kind == "V":
        raise InputError(f"{where} holds records or bfloat16, which .npz cannot name. Save it as float32.")
    return array
