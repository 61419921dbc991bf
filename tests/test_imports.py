"""Importing Keras loads our layers, so a module of ours that imports it first may be met half made."""

import pytest
from support import run_python

EACH_MODULE_FIRST = """
import builtins, importlib, importlib.util, pkgutil, sys
import keras, tf_labelguard, wrapt

loaded_by_keras = {name for name in sys.modules if name.startswith("tf_labelguard.")}
real_import, hooks = builtins.__import__, []

def import_as_if_for_the_first_time(name, *rest, **named):
    while hooks and name.partition(".")[0] in ("keras", "tensorflow", "tf_keras"):
        hooks.pop()(keras)
    return real_import(name, *rest, **named)

modules = [*pkgutil.walk_packages(tf_labelguard.__path__, "tf_labelguard.")]
wrapt.register_post_import_hook = lambda hook, _: hooks.append(hook)
builtins.__import__ = import_as_if_for_the_first_time
for module in modules:
    is_inside = module.name in loaded_by_keras and not module.ispkg
    if is_inside or module.name.endswith(("__main__", "_kernels")):
        continue
    for name in [name for name in sys.modules if name.startswith("tf_labelguard") and "core" not in name]:
        del sys.modules[name]
    hooks.clear()
    try:
        importlib.import_module(module.name)
    except ImportError as error:
        print(module.name, error)
print("tried", len(modules) > 100)
"""


@pytest.mark.long
def test_any_package_or_caller_may_be_imported_before_keras():
    assert run_python(EACH_MODULE_FIRST).splitlines() == ["tried True"]
