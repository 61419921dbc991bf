import gc
import pickle
import tracemalloc

import numpy as np
import pytest
from attacks.stand_ins import World, attack, max_norm, pure_noise, unguarded

from tf_labelguard.attacks import ATTACKS, AttackSuite, Batch, _history, leak_report

pytestmark = pytest.mark.filterwarnings("error")


def random_batch(rng, rows, rate, width=4, **extra):
    sent, clean, embeddings, negative, positive = rng.normal(size=(5, rows, width))
    candidates = {"if_negative": negative, "if_positive": positive}
    return Batch(sent, rng.random(rows) < rate, clean=clean, embeddings=embeddings, **candidates, **extra)


@pytest.mark.long
@pytest.mark.parametrize(("rate", "batches"), [(0.3, 20), (0.001, 250)])
def test_random_scores_read_one_half_within_the_band(rate, batches):
    rng, suite = np.random.default_rng(0), AttackSuite()
    for step in range(batches):
        suite.observe(random_batch(rng, 1024, rate, ids=np.arange(1024) + 1024 * (step // 2)))
    leaks = suite.results()
    assert tuple(leaks) == ATTACKS
    assert [name for name, leak in leaks.items() if not leak.auc < leak.chance < 0.62] == []


def test_a_leak_shows_at_a_rare_positive_rate():
    names = ["norm", "spectral", "neighbour", "cluster", "probe", "informed"]
    leaks = attack(names, unguarded, World(width=8, rate=0.001), batches=60, rows=1024).results()
    assert [name for name in names if leaks[name].auc < 0.97] == []


@pytest.mark.parametrize("rate", [0, 1])
def test_one_class_gives_no_figure(rate):
    suite = AttackSuite()
    for rows in (0, 1, 2, 3000):
        suite.observe(random_batch(np.random.default_rng(0), rows, rate, ids=np.arange(rows)))
    assert (suite.results(), suite.batches, suite.skipped) == ({}, 4, 0)


@pytest.mark.parametrize("value", [0.0, 1.0])
@pytest.mark.parametrize("width", [1, 8])
def test_constant_arrays_read_one_half(value, width):
    same, labels = np.full((2048, width), value), np.random.default_rng(0).random(2048) < 0.3
    arrays = dict.fromkeys(["clean", "embeddings", "if_negative", "if_positive"], same)
    report = leak_report(same, labels, **arrays, canaries=np.arange(2048) % 2)
    assert report == pytest.approx(dict.fromkeys(report, 0.5), abs=0.01)
    assert len(report) >= 9


@pytest.mark.parametrize("name", ["gradients", "clean", "embeddings", "if_positive"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_non_finite_batch_is_skipped_and_counted(name, value):
    suite = attack(None, max_norm, batches=2)
    before, rows = suite.results(), World().draw(16)
    rows["gradients"] = rows["clean"].copy()
    rows[name][3, 3] = value
    suite.observe(Batch(**rows))
    assert (suite.results(), suite.batches, suite.skipped) == (before, 3, 1)


def test_only_and_since():
    world, suite = World(), AttackSuite(["norm", "spectral"])
    for guard, only in ((pure_noise, None), (unguarded, ["spectral"])):
        rows = world.draw(500)
        suite.observe(Batch(guard(rows, world.rng), rows["labels"]), only=only)
    assert suite.results()["spectral"].auc < 0.85
    assert {name: leak.auc for name, leak in suite.results(since=1).items()} == {"spectral": 1.0}
    assert suite.results(since=suite.batches) == suite.results(canaries=True) == {}


def test_a_figure_does_not_depend_on_the_other_attacks():
    for name, leak in attack(None, max_norm).results().items():
        assert attack([name], max_norm).results()[name].auc == pytest.approx(leak.auc, abs=0.01)


def test_the_width_may_change():
    suite = AttackSuite()
    for width in (8, 600, 8):
        rows = World(width=width).draw(2000)
        suite.observe(Batch(rows["clean"], **rows))
    assert suite.results()["norm"].auc > 0.9
    assert suite.results(since=1)["probe"].auc > 0.99


@pytest.mark.parametrize(("window", "positives", "batches"), [(1000, 50, 10), (1001, 50, 11), (100, 2, 50)])
def test_the_window_holds_enough_rows_and_enough_of_each_class(window, positives, batches):
    rng, suite = np.random.default_rng(0), AttackSuite(["norm"], window=window)
    for _ in range(300):
        suite.observe(Batch(rng.random(100), np.arange(100) < positives))
    leak = suite.results()["norm"]
    assert (leak.positives, leak.negatives) == (batches * positives, batches * (100 - positives))


def test_the_window_holds_enough_canaries():
    rng, suite = np.random.default_rng(0), AttackSuite(["norm"], window=100)
    for _ in range(300):
        suite.observe(Batch(rng.random(100), np.arange(100) % 2, canaries=np.arange(100) < 4))
    assert suite.results(canaries=True)["norm"].positives == 100


@pytest.mark.long
@pytest.mark.parametrize("rate", [0, 0.2])
def test_memory_is_flat_with_a_window(rate, monkeypatch):
    monkeypatch.setattr(_history, "MOST_SCORES", 10_000)
    names = [name for name in ATTACKS if name != "probe" or not rate]
    rng, suite = np.random.default_rng(0), AttackSuite(names, window=4096)

    def peak_over(steps):
        gc.collect()
        tracemalloc.reset_peak()
        for _ in range(steps):
            suite.observe(random_batch(rng, 2048, rate, ids=rng.integers(0, 2**62, 2048)))
        return tracemalloc.get_traced_memory()[1]

    tracemalloc.start()
    try:
        early, late = peak_over(50), peak_over(100)
    finally:
        tracemalloc.stop()
    assert late < 1.1 * early


@pytest.mark.long
def test_the_probe_forgets():
    def size(batches):
        return len(
            pickle.dumps(attack(["probe"], max_norm, World(width=8), batches=batches, rows=4096, window=100))
        )

    assert size(28) < 1.1 * size(16)


def test_the_cap_samples_examples_and_keeps_all_their_sightings(monkeypatch):
    monkeypatch.setattr(_history, "MOST_SCORES", 500)
    rows, suite = World().draw(5000), AttackSuite(["accumulated"], window=10**6)
    for _ in range(2):
        for part in np.arange(5000).reshape(5, 1000):
            suite.observe(Batch(rows["clean"][part], rows["labels"][part], ids=part))
            leaks = suite.results()
    assert leaks["accumulated"].positives + leaks["accumulated"].negatives == 500


def test_a_custom_attack_sees_gradients_and_embeddings_only():
    rows, seen = World().draw(100), []

    def length(gradients, embeddings):
        seen.append((gradients.shape, embeddings, gradients.flags.writeable))
        return np.linalg.norm(gradients, axis=1)

    report = leak_report(rows["clean"], rows["labels"], attacks=["norm"], custom={"length": length})
    assert report.details["length"] == report.details["norm"]
    assert seen == [((100, 32), None, False)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": ["nrom"]}, "no attack named"),
        ({"attacks": "norm"}, "sequence"),
        ({"attacks": ["direction"]}, "needs clean"),
        ({"custom": {"norm": len}}, "cannot name"),
        ({"custom": {"mine": 3}}, "not a function"),
        ({"custom": {"mine": lambda *_: [1]}}, "one score per row"),
        ({"custom": {"mine": lambda *_: [np.nan] * 4}}, "finite"),
        ({"batch_size": 0}, "batch_size"),
        ({"labels": [1, 1, 1, 1]}, "both classes"),
        ({"canaries": [1, 0, 1, 0]}, "canaries"),
        ({"gradients": [np.inf] * 4}, "NaN or infinity"),
    ],
)
def test_a_report_refuses_what_it_cannot_answer(options, message):
    with pytest.raises(ValueError, match=message):
        leak_report(**{"gradients": np.eye(4), "labels": [0, 1, 0, 1], **options})
