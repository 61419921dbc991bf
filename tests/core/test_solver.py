import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import reached, reference_cases, run_python

import tf_labelguard as lg

CASE = {"negative_variance": 1, "positive_variance": 3, "dim": 8, "mean_gap_sq": 5, "positive_rate": 0.1}


def test_reference_cases_meet_the_target_with_the_least_power():
    cases = reference_cases()
    assert len(cases) == 240
    for case, least in cases:
        solution = lg.solve_sum_kl(**case)
        sum_kl, power = reached(case, *dataclasses.astuple(solution)[2:])
        assert sum_kl <= case["sum_kl"] * (1 + 1e-9)
        assert [power, solution.power] == pytest.approx([least, least], rel=1e-6, abs=0)
        assert solution.sum_kl == pytest.approx(sum_kl, rel=1e-6)


def test_the_least_power_buys_back_the_target():
    for case, least in reference_cases():
        target = case.pop("sum_kl")
        if least:
            assert lg.solve_sum_kl(**case, power=least).sum_kl == pytest.approx(target, rel=1e-6)


sizes = st.just(0.0) | st.floats(-12, 12).map(lambda exponent: 10**exponent)


@pytest.mark.long
@settings(derandomize=True, max_examples=500, deadline=None)
@given(sizes, sizes, sizes, st.integers(1, 10_000), st.floats(1e-6, 1 - 1e-6), st.floats(1e-4, 50))
def test_any_problem_gets_valid_noise(u, v, c, dim, rate, target):
    s = lg.solve_sum_kl(
        negative_variance=u, positive_variance=v, dim=dim, mean_gap_sq=c, positive_rate=rate, sum_kl=target
    )
    assert np.isfinite(dataclasses.astuple(s)).all()
    assert s.sum_kl <= target * (1 + 1e-6)
    assert 0 <= s.negative_across <= s.negative_along * (1 + 1e-9)
    assert 0 <= s.positive_across <= s.positive_along * (1 + 1e-9)


@pytest.mark.parametrize(
    "bad",
    [{"dim": 0}, {"positive_rate": 1}, {"mean_gap_sq": -1}, {"sum_kl": 0}, {"negative_variance": np.nan}],
)
def test_bad_arguments_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        lg.solve_sum_kl(**{**CASE, **bad})


def test_needs_no_tensorflow():
    code = f"import sys, tf_labelguard as lg; lg.solve_sum_kl(**{CASE}); print('tensorflow' in sys.modules)"
    assert run_python(code).strip() == "False"
