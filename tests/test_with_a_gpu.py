"""With a GPU in sight Keras turns XLA on. The first pages of the manual and every command must still work."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest
from support import TESTS

pytestmark = pytest.mark.long


def run(*arguments):
    path = os.pathsep.join([str(TESTS / "pretend_gpu"), *filter(None, [os.environ.get("PYTHONPATH")])])
    command, environment = [sys.executable, *map(str, arguments)], {**os.environ, "PYTHONPATH": path}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    towns, heights = rng.integers(3, size=4500), rng.normal(size=4500)
    rows = [
        f"order-{n},{'abc'[town]},{height:.3f},{'xy'[n % 2]},{int(town + height > 1.5)}"
        for n, (town, height) in enumerate(zip(towns, heights, strict=True))
    ]
    for name, part in (("people", rows[:1000]), ("others", rows[1000:1500]), ("many", rows)):
        (tmp_path / f"{name}.csv").write_text("\n".join(["id,town,height,group,bought", *part]))


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_the_manual(page):
    code = "\n".join(re.findall(r"```python\n(.*?)```", (TESTS.parent / page).read_text(), re.DOTALL))
    assert run("-c", f"{code}\nprint(model.jit_compile)").endswith("True\n")


def test_both_parties():
    assert "Epsilon spent: 1" in run(TESTS.parent / "examples" / "two_parties.py")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "extractor train people.csv --private group --task bought --drop id --lambda 0.3 --out made",
            "made",
        ),
        ("audit property many.csv --label bought --property group --drop id", "AUC"),
        ("audit membership people.csv others.csv --label bought --drop id --train network", "AUC"),
    ],
    ids=lambda words: "-".join(words.split()[:2]),
)
def test_a_command(command, expected):
    assert expected in run("-m", "tf_labelguard", *command.split())
