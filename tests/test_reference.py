"""Every public name is explained, every docstring's example runs, and the reference builds."""

import importlib
import importlib.util
import inspect
import re
import subprocess
import textwrap

import pytest
from support import TESTS

import tf_labelguard as lg
from tf_labelguard.guards import _registry

IMPORTS = "import keras\nimport numpy as np\nimport tensorflow as tf\nimport tf_labelguard as lg"
EXAMPLE = re.compile(r"^Example:\n((?:(?: {4}.*)?(?:\n|$))+)", re.MULTILINE)
MUST_HAVE_AN_EXAMPLE = {
    *("lg.protect", "lg.SplitModel", "lg.LabelDP", "lg.PooledLabels", "lg.SumKLNoise", "lg.MaxNormAlignment"),
    *("lg.NoiseGuard", "lg.with_labels", "lg.LeakageMonitor", "lg.pool_labels", "lg.randomize_labels"),
    *("lg.ActiveParty", "evaluate.compare", "parties.serve", "parties.score", "serving.export"),
    *("tiprdc.TIPRDC", "tiprdc.Transport", "ops.sum_kl_noise", "ops.max_norm_noise", "ops.norm_leak_auc"),
    *("attacks.leak_report", "attacks.AttackSuite", "attacks.crafted_leak", "attacks.feature_leaks"),
}


def public_objects(module, prefix):
    for name in getattr(module, "__all__", ()):
        found = getattr(module, name)
        if inspect.ismodule(found):
            yield from public_objects(found, name)
        elif callable(found):
            yield f"{prefix}.{name}", found


PUBLIC = dict(public_objects(lg, "lg")) | dict(public_objects(lg.tabular, "tabular"))
if importlib.util.find_spec("tf_keras"):
    PUBLIC |= dict(public_objects(lg.keras2, "keras2"))
EXAMPLES = {
    title: textwrap.dedent(match[1])
    for title, found in PUBLIC.items()
    if (match := EXAMPLE.search(inspect.cleandoc(found.__doc__ or "")))
}
TITLES = {code: title for title, code in EXAMPLES.items()}.values()  # An object may have two names.


def test_every_public_name_has_a_docstring():
    assert [title for title, found in PUBLIC.items() if not found.__doc__] == []


def test_the_main_entry_points_have_examples():
    assert MUST_HAVE_AN_EXAMPLE - set(EXAMPLES) == set()


@pytest.mark.parametrize("title", list(TITLES))
def test_example(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_registry, "_ENTRIES", dict(_registry._ENTRIES))  # Some examples register a guard.
    exec(f"{IMPORTS}\n{EXAMPLES[title]}", {})


@pytest.mark.long
def test_the_reference_builds(tmp_path):
    pytest.importorskip("pdoc")
    command = ["make", "--old-file=install", "reference", f"REFERENCE={tmp_path}"]
    subprocess.run(command, cwd=TESTS.parent, check=True)
    assert "partner's half" in (tmp_path / "tf_labelguard.html").read_text().replace("&#39;", "'")
