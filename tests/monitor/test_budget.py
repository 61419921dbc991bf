"""When a budget stops a run, and by which figure."""

import keras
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


@pytest.mark.parametrize(
    ("budget", "broken"),
    [
        ({"auc": 0.74, "epsilon_lower": 1.1, "tpr_at_1pct_fpr": 0.03, "tpr_at_0_1pct_fpr": 0.003}, None),
        ({"auc": 0.7}, "auc"),
        ({"auc": 0.74, "epsilon_lower": 0.5}, "epsilon_lower"),
    ],
)
@pytest.mark.filterwarnings("error:The partner's embeddings look crafted")
def test_a_guard_with_a_proof_is_judged_by_it_and_not_by_what_features_predict(budget, broken, key):
    rng, breaches = np.random.default_rng(0), []
    monitor = lg.LeakageMonitor(
        every=1, budget=budget, budget_attacks=["embedding"], on_breach=breaches.append
    )
    head = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    party = lg.ActiveParty(head, guard="label-dp:1", key_file=key, monitor=monitor)
    for step in range(4):
        y = rng.random(1024) < 0.3
        embedding = (rng.normal(size=(1024, 2)) + 4 * y[:, None]).astype("f")
        embedding[0] *= 1000 if step == 0 else 1
        party.train_step(embedding, y, ids=1024 * step + np.arange(1024))
    report = monitor.report
    assert report.leaks["embedding"].exceeds(0.74) and report.crafted_batches == 1
    assert [(each.attack, each.figure) for each in breaches] == ([("proof", broken)] if broken else [])
    assert (report.over_budget, report.epsilon) == (bool(broken), 1)
    assert report.scalars()["guard/proven_auc"] == pytest.approx(0.731, abs=1e-3)
    assert report.scalars()["guard/leaks_include_features"] == 1
    assert {leak["epsilon_lower"] for leak in report.document()["leaks"].values()} == {None}
