"""Builds the core as a Python module and as a library of TensorFlow ops, and the account's module."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import Extension, setup

CORE = sorted(glob("cc_ops/core/*.cc"))
ACCOUNT = [*sorted(glob("cc_ops/account/*.cc")), "cc_ops/core/keyed_draws.cc", "cc_ops/core/execution.cc"]
HEADERS = sorted(glob("cc_ops/*/*.h"))
# No -march=native, which would tie the wheel to this machine; no -ffast-math, which drops NaN checks.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fno-math-errno", "-fopenmp-simd", "-fvisibility=hidden", "-Wall"]
FLAGS += ["-fno-wrapv"]  # Python adds -fwrapv, which slows the inner loops.
FLAGS += ["-fno-trapping-math"]  # Lets loops that take a minimum vectorise. NaN still propagates.


def extension(kind: type[Extension], name: str, sources: list[str], libraries: list[str]) -> Extension:
    return kind(
        name,
        sources,
        depends=HEADERS,
        include_dirs=["."],
        libraries=libraries,
        extra_compile_args=[*FLAGS],
        extra_link_args=["-pthread"],
        language="c++",
    )


ParallelCompile().install()
setup(
    ext_modules=[
        extension(Pybind11Extension, "tf_labelguard._core", [*CORE, "cc_ops/python/module.cc"], []),
        extension(Extension, "tf_labelguard.ops._kernels", [*CORE, "cc_ops/tensorflow/ops.cc"], ["dl"]),
        extension(Pybind11Extension, "tf_labelguard._account_core", ACCOUNT, []),
    ]
)
