"""When a budget stops a run, and by which figure."""

import numpy as np
import pytest
from monitor.loops import loop
from split import click_data, fit, split_model
from support import leaky_batch

import tf_labelguard as lg

pytestmark = pytest.mark.filterwarnings("ignore:Label leak over budget")


def steps_until_stopped(step, batches):
    for count, batch in enumerate(batches, 1):
        try:
            step(*batch)
        except lg.monitor.LeakBudgetExceeded:
            return count
    return None


@pytest.mark.parametrize("batch_size", [64, 512])
def test_an_unguarded_fit_stops_early_in_its_first_epoch(batch_size):
    monitor = lg.LeakageMonitor(budget=0.7, on_breach="stop")
    model = split_model(lg.LeakageTap(), wire=False, bias=0.0)
    fit(model, *click_data(40_000), batch_size=batch_size, callbacks=[monitor])
    assert monitor.breach.step * batch_size <= 3072
    assert int(model.optimizer.iterations) == monitor.breach.step


@pytest.mark.parametrize(("budget", "least_positives"), [(0.7, 41), (0.9, 138)])
def test_with_rare_positives_it_stops_as_soon_as_chance_allows(budget, least_positives):
    _, step = loop(lg.LeakageTap(), budget=budget, on_breach="stop")
    steps = steps_until_stopped(step, (leaky_batch(positives=2, rate=0.002, seed=s) for s in range(200)))
    assert least_positives <= 2 * steps <= 1.25 * least_positives + 6


def test_a_leak_that_starts_late_is_stopped_soon_after_the_next_report():
    rng = np.random.default_rng(0)
    noise = [(rng.normal(size=(1024, 16)).astype("f"), leaky_batch(seed=s)[1]) for s in range(100)]
    _, step = loop(lg.LeakageTap(), every=30, budget=0.7, on_breach="stop")
    assert 100 < steps_until_stopped(step, [*noise, *(leaky_batch(seed=s) for s in range(80))]) <= 150


@pytest.mark.parametrize(
    "budget", [{"tpr_at_1pct_fpr": 0.05}, {"auc": 0.8, "tpr_at_0_1pct_fpr": 0.05}, {"epsilon_lower": 1}]
)
def test_certainty_about_a_few_breaks_a_budget_that_the_auc_does_not(budget):
    def batches(exposed_share):
        rng = np.random.default_rng(0)
        for _ in range(16):
            y = rng.random(2048) < 0.2
            exposed = y & (rng.random(2048) < exposed_share)
            yield (rng.normal(size=(2048, 4)) + 99 * exposed[:, None]).astype("f"), y.astype("f")

    monitor, step = loop(lg.LeakageTap(), budget=budget, on_breach="stop")
    assert steps_until_stopped(step, batches(0.4))
    figure = list(budget)[-1]
    assert (monitor.breach.figure, monitor.breach.budget) == (figure, budget[figure])
    assert f"{figure} {monitor.breach.value:.3f}" in str(monitor.breach)
    assert monitor.breach.auc < 0.8
    assert not steps_until_stopped(loop(lg.LeakageTap(), budget=budget, on_breach="stop")[1], batches(0))


@pytest.mark.parametrize("budget", [{}, {"tpr": 0.1}, {"auc": 0.4}, {"tpr_at_1pct_fpr": 5}, "0.7"])
def test_a_bad_budget_is_named(budget):
    with pytest.raises(ValueError, match="budget"):
        lg.LeakageMonitor(budget=budget)
