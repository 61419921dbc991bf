"""Loads the C++ ops, and chooses between them and stock TensorFlow ops."""

import ctypes
import functools
import importlib.util
import os
import warnings
from typing import Any

import tensorflow as tf

from tf_labelguard._base import _checks
from tf_labelguard._base._compat import under_xla

PATHS = ("auto", "native", "portable")


@functools.cache
def kernels() -> Any:
    """The module of native ops, or None after one warning."""
    try:
        spec = importlib.util.find_spec("tf_labelguard.ops._kernels")
        if spec is None or spec.origin is None:
            raise OSError("the library was not built")
        library = tf.load_op_library(spec.origin)
        missing = ctypes.CDLL(spec.origin).LabelguardMissingSymbol
        missing.restype = ctypes.c_char_p
        if name := missing():
            raise OSError(f"this TensorFlow has no {name.decode()}")
        return library
    except (OSError, RuntimeError, tf.errors.OpError) as error:
        warnings.warn(
            f"tf_labelguard's C++ ops did not load: {error}. The portable path gives the same protection, "
            "more slowly. Reinstall the package with a C++ compiler to mend this.",
            RuntimeWarning,
            stacklevel=2,
        )
        return None


def active_path(path: str = "auto") -> str:
    """Returns "native" or "portable": the path that an op called here, with this `path`, takes.

    "auto" follows the variable LABELGUARD_PATH if that is set. Otherwise it is native on a CPU, and
    portable under XLA, with a GPU, or if the C++ library does not load.
    """
    if _checks.choice("path", path, PATHS) == "auto":
        path = _checks.choice("LABELGUARD_PATH", os.environ.get("LABELGUARD_PATH") or "auto", PATHS)
    if path == "auto":
        portable = under_xla() or tf.config.get_visible_devices("GPU") or kernels() is None
        return "portable" if portable else "native"
    if path == "native" and under_xla():
        raise ValueError("The native path cannot run under XLA. Use path='auto', or jit_compile=False.")
    if path == "native" and kernels() is None:
        raise RuntimeError("The native path was forced, but its library did not load. Use path='auto'.")
    return path


def threads() -> int:
    """TensorFlow's intra-op thread count, by TensorFlow's own order of precedence."""
    variable = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    configured = tf.config.threading.get_intra_op_parallelism_threads()
    return configured or (int(variable) if variable.isdigit() else 0) or cores or 1
