"""DeepCTR's own DeepFM, judged by a tap on each of the partner's tables. deepfm_runs.py has the method."""

import json
import re

import pytest
from support import TESTS, run_python

SCRIPT = TESTS / "keras2" / "deepfm_runs.py"


def runs(*setups):
    code = f"import runpy, sys; sys.argv[1:] = {setups!r}; runpy.run_path({str(SCRIPT)!r}, None, '__main__')"
    return [json.loads(line) for line in run_python(code).splitlines()]


def is_private(run):
    """At sumKL 0.16 the best attack on Gaussian classes has AUC 0.611."""
    return run["norm"] < 0.56 and run["direction"] < 0.63


def is_useful(run):
    """Our own columns alone give 0.58, and all columns with no guard 0.74."""
    return run["auc"] > 0.71


@pytest.mark.long
def test_sum_kl_passes_both_checks_and_each_sabotage_fails_one():
    guarded, broken, zeros = runs("sum-kl", "broken", "zeros")
    assert is_private(guarded) and is_useful(guarded) and not guarded["warnings"]
    assert is_useful(broken) and not is_private(broken) and broken["norm"] > 0.95
    assert is_private(zeros) and not is_useful(zeros)


@pytest.mark.long
def test_xla_max_norm_randomised_labels_and_a_guard_on_the_dnn_alone():
    xla, max_norm, randomised, dnn_only = runs("sum-kl-xla", "max-norm", "randomised", "dnn-only")
    assert is_private(xla) and is_useful(xla) and not xla["warnings"]
    assert max_norm["norm"] < 0.62 and is_useful(max_norm) and not max_norm["warnings"]
    assert randomised["direction"] < 0.75 and is_useful(randomised)
    assert randomised["predicted"] == pytest.approx(randomised["rate"], abs=0.015)

    assert "'linear0sparse_emb_ad'" in dnn_only["refusal"]
    assert all(table in dnn_only["refusal of fit"] for table in ("/sparse_emb_ad/", "/linear0sparse_emb_ad/"))


@pytest.mark.long
def test_the_example(tmp_path):
    code = f"""
import os, runpy
runpy.run_path({str(SCRIPT)!r})  # Imports DeepCTR without its version check.
import tf_keras
os.chdir({str(tmp_path)!r})
tf_keras.utils.set_random_seed(0)
runpy.run_path({str(TESTS.parent / "examples" / "keras2_deepfm.py")!r})
"""
    auc, clean, guarded, loaded = map(float, re.findall(r"[\d.]+$", run_python(code), re.MULTILINE))
    assert auc > 0.7 and clean > 0.9 and max(guarded, loaded) < 0.6
