"""docs/reference.md follows the source, every public name is explained, and every example runs."""

import importlib
import importlib.util
import inspect
import sys

import pytest
from support import TESTS

from tf_labelguard import guards

_spec = importlib.util.spec_from_file_location("reference_tool", TESTS.parent / "tools" / "reference.py")
sys.modules[_spec.name] = reference = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(reference)

EXAMPLES = reference.examples()
MUST_HAVE_AN_EXAMPLE = {
    *("lg.protect", "lg.SplitModel", "lg.LabelDP", "lg.PooledLabels", "lg.SumKLNoise", "lg.MaxNormAlignment"),
    *("lg.NoiseGuard", "lg.with_labels", "lg.LeakageMonitor", "lg.pool_labels", "lg.randomize_labels"),
    *("lg.ActiveParty", "evaluate.compare", "parties.serve", "parties.score", "serving.export"),
    *("tiprdc.TIPRDC", "tiprdc.Transport", "ops.sum_kl_noise", "ops.max_norm_noise", "ops.norm_leak_auc"),
    *("attacks.leak_report", "attacks.AttackSuite", "attacks.crafted_leak", "attacks.feature_leaks"),
}


def test_the_page_is_current():
    assert reference.PAGE.read_text(encoding="utf-8") == reference.page(), "Run `make reference`."


def test_every_public_name_has_a_docstring():
    assert [entry.title for entry in reference.entries() if not entry.definition.docstring] == []


def test_the_main_entry_points_have_examples():
    assert MUST_HAVE_AN_EXAMPLE - set(EXAMPLES) == set()


@pytest.mark.parametrize("package", reference.public_modules())
def test_the_page_has_what_an_import_gives(package):
    """The tool follows imports in the source, so check it against Python's own answer."""
    if package.endswith("keras2"):
        pytest.importorskip("tf_keras")
    module = importlib.import_module(package)
    objects = {name: getattr(module, name) for name in module.__all__}
    listed = {entry.name: entry.definition for entry in reference.entries() if entry.package == package}
    assert set(listed) == {name for name, found in objects.items() if not inspect.ismodule(found)}
    for name, definition in listed.items():
        if callable(objects[name]):
            assert inspect.cleandoc(objects[name].__doc__) == definition.docstring


@pytest.mark.parametrize("title", EXAMPLES)
def test_example(title, tmp_path, monkeypatch):
    if title.startswith("keras2."):
        pytest.importorskip("tf_keras")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(guards, "_ENTRIES", dict(guards._ENTRIES))  # Some examples register a guard.
    exec(f"{reference.IMPORTS}\n{EXAMPLES[title]}", {})
