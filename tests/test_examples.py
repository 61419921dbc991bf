"""The examples run as written."""

import re
import runpy
import sys

import keras
import pytest
from support import TESTS


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    """Runs an example, and returns the figure at the end of each line that it prints."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        keras.utils.set_random_seed(0)
        runpy.run_path(str(TESTS.parent / "examples" / name))
        return [
            float(figure) for figure in re.findall(r"\d+(?:\.\d+)?$", capsys.readouterr().out, re.MULTILINE)
        ]

    return run


@pytest.mark.long
def test_drop_in_layer(run):
    assert run("drop_in_layer.py")[0] > 0.8


def test_custom_loop(run):
    before, after = run("custom_loop.py")
    assert before > 0.9
    assert 0.35 < after < 0.65


@pytest.mark.long
def test_protect_deepfm(run, data_dir):
    served, shareable = run("protect_deepfm.py", data_dir / "movielens-small-ratings.csv.gz")[:2]
    assert served > 0.7 and shareable > 0.68
