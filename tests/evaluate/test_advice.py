"""The advice, on scores whose true AUC is known. Nothing here trains."""

import numpy as np
import pytest
from scipy import special, stats

from tf_labelguard import guards
from tf_labelguard.attacks import FeatureLeak
from tf_labelguard.attacks._auc import auc
from tf_labelguard.attacks._leak import measure
from tf_labelguard.evaluate import Comparison, Run, Split, Task
from tf_labelguard.evaluate._plan import Settings, default_guards
from tf_labelguard.evaluate._results import Scores, Trial, Utility
from tf_labelguard.tabular import Table

PROOF = {"epsilon": 1.0, "max_auc": 0.731, "assumptions": []}


def scores(true_auc, positives, seed=0):
    labels = np.arange(11 * positives) < positives
    noise = np.random.default_rng(seed).normal(size=len(labels))
    return Scores(noise + labels * 2**0.5 * stats.norm.ppf(true_auc), labels)


def leak(true_auc, positives=2000, seed=0):
    return measure(*scores(true_auc, positives, seed))


def run(guard, leaks, quality=0.8, *, positives=3000, seed=1, calibration=1.0, **more):
    held_out = scores(quality, positives, seed)
    utility = Utility(auc(*held_out), 0.1, calibration, auc(*held_out), 1)
    trial = Trial(0, utility, leaks, leaks, scores={"validation": held_out, "test": held_out}, **more)
    return Run(guards.parse(guard), [trial])


def comparison(*runs, **more):
    settings = Settings(1, 64, (0,), canary_share=0.1, max_leak=0.75)
    task = Task(Table(100_000, {}), np.arange(100_000) < 200, ["theirs"], [])
    return Comparison("log", task, settings, list(runs), **more)


def test_a_dozen_canaries_neither_reject_a_proof_nor_pass_a_leak():
    for seed in range(100):
        proven = run("label-dp:1", {"probe": leak(0.731, 12, seed)}, 0.6, positives=50, privacy=PROOF)
        leaky = run("max-norm", {"probe": leak(0.81, 12, seed)}, 0.9, positives=50)
        assert comparison(proven, leaky).recommended() is proven


def test_a_proof_that_an_attack_beats_does_not_count():
    result = comparison(run("label-dp:1", {"probe": leak(0.9)}, privacy=PROOF))
    assert result.recommended() is None
    assert "do not trust its proof" in result.verdict()


def test_every_attack_and_epoch_counts():
    quiet = {"probe": leak(0.6)}
    assert comparison(run("sum-kl", quiet)).recommended()
    assert not comparison(run("sum-kl", {**quiet, "accumulated_informed": leak(0.9)})).recommended()
    result = comparison(run("sum-kl", quiet, canary_leaks_by_epoch=[quiet, {"probe": leak(0.9)}]))
    assert (result.recommended(), result.judgement(result.runs[0]).basis) == (None, "probe in epoch 2")


@pytest.mark.parametrize("privacy", [None, PROOF], ids=["measured", "proven"])
def test_own_features_count_by_what_the_gradient_adds(privacy):
    def result(with_gradient, without):
        found = {"age": FeatureLeak(leak(with_gradient), leak(without))}
        more = {"feature_leaks": found, "own_features_cross": True, "privacy": privacy}
        return comparison(run("label-dp:1" if privacy else "sum-kl", {"probe": leak(0.6)}, **more))

    assert result(0.95, 0.6).recommended() is None
    assert "reads 'age' at AUC 0.95" in result(0.95, 0.6).verdict()
    assert result(0.95, 0.95).recommended()


def test_the_data_that_it_asks_for_would_decide():
    typical = min((leak(0.71, 60, seed) for seed in range(20)), key=lambda each: abs(each.auc - 0.71))
    result = comparison(run("sum-kl", {"probe": typical}))
    judgement, reading = result.judgement(result.runs[0]), result.runs[0].trials[0].canary_leaks["probe"]
    assert judgement.status == "undecided"
    assert (
        f"cannot decide whether sum-kl is within the limit. That would take about {judgement.data_needed}"
        in result.verdict()
    )
    more = [leak(reading.auc, 60 * judgement.data_needed, seed) for seed in range(20)]
    assert np.median([each.auc_upper for each in more]) <= 0.75


@pytest.mark.parametrize(
    ("gain", "positives", "answer", "words"),
    [(0, 3000, True, "is as good"), (0.1, 3000, False, ""), (0.06, 20, None, "may be as good")],
)
def test_it_says_when_no_gradient_is_as_good(gain, positives, answer, words):
    frozen = run("frozen", {}, 0.7, positives=positives, seed=1)
    result = comparison(
        frozen,
        run("label-dp:1", {}, 0.7 + gain, positives=positives, seed=1 + 2 * (answer is None), privacy=PROOF),
    )
    assert result.document()["no_gradient_is_as_good"] is answer
    assert (f"Sending no gradient {words}" in result.verdict()) == bool(words)


def test_the_margin_of_a_difference_covers_the_truth():
    found = [
        run("none", {}, 0.8, positives=60, seed=i).advantage(
            run("frozen", {}, 0.7, positives=60, seed=500 + i)
        )
        for i in range(200)
    ]
    assert 0.9 < np.mean([abs(each.auc - 0.1) <= each.margin for each in found]) < 0.99


def test_noise_on_the_validation_rows_does_not_change_the_choice():
    for seed in range(10):
        options = {"positives": 15, "quality": 0.6}
        strong = run("label-dp:0.4", {}, seed=seed, privacy={**PROOF, "max_auc": 0.6}, **options)
        mild = run("label-dp:1", {}, seed=20 + seed, privacy=PROOF, **options)
        assert comparison(strong, mild).recommended() is mild


def test_poor_calibration_is_in_the_verdict():
    assert "0.01 times" in comparison(run("label-dp:1", {}, calibration=0.01, privacy=PROOF)).verdict()
    assert "Calibration" not in comparison(run("label-dp:1", {}, calibration=1.1, privacy=PROOF)).verdict()


@pytest.mark.parametrize(("rate", "separate"), [(0.2, False), (0.002, True), (0.998, True)])
def test_canaries_are_enough_to_measure_and_keep_batches_realistic(rate, separate):
    rows = np.arange(80_000)
    labels = (np.random.default_rng(0).random(len(rows)) < rate).astype(np.float32)
    split = Split(labels, np.zeros(len(rows), bool), rows[:60_000], rows[60_000:70_000], rows[70_000:])
    plan = Settings(1, 64, (0,)).with_enough_canaries(len(split.train), split.positive_rate)
    planted, rarer = split.with_canaries(plan.canary_share, 0, plan.canary_boost), float(rate < 0.5)
    assert plan.separate_canary_run == separate
    assert np.sum(planted.labels[planted.canaries] == rarer) >= 140
    assert np.sum(planted.labels[split.train] == rarer) < 2.3 * np.sum(labels[split.train] == rarer)
    assert not planted.canaries[60_000:].any()
    np.testing.assert_array_equal(planted.labels[~planted.canaries], labels[~planted.canaries])
    assert abs(np.corrcoef(planted.labels[planted.canaries], labels[planted.canaries])[0, 1]) < 0.05


def test_the_sweep_is_milder_for_rare_labels():
    def sweep(rate):
        return [spec.text for spec in default_guards(0.75, rate, sweep=True)]

    common, rare = sweep(0.2), sweep(0.002)
    assert "label-dp:1" in common and "label-dp:1" in rare
    assert "label-dp:0.4" in set(common) - set(rare) and "label-dp:6" in set(rare) - set(common)
    assert sweep(0.998) == rare


@pytest.mark.parametrize("limit", [0.51, 0.6, 0.73, 0.75, 0.8, 0.95])
def test_the_default_guards_are_just_within_the_limit_and_pool_labels(limit):
    strength = {spec.name: spec.strength for spec in default_guards(limit, 0.002, sweep=False)}
    bounds = special.expit(strength["label-dp"]), stats.norm.cdf((strength["pooled"] / 2) ** 0.5)
    assert all(limit - 0.02 < bound <= limit for bound in bounds)
    assert 0.5 + strength["sum-kl"] ** 0.5 / 2 - strength["sum-kl"] / 8 <= limit


def test_if_the_unguarded_model_learnt_nothing_that_comes_first():
    def result(unguarded):
        runs = [run(name, {}, quality, positives=100, seed=seed, privacy=PROOF) for name, quality, seed in (
            ("none", unguarded, 2), ("frozen", 0.5, 3), ("label-dp:1", 0.5, 4)
        )]  # fmt: skip
        return comparison(*runs).document()

    useless, useful = result(0.52), result(0.8)
    assert useless["verdict"].startswith("Even with no guard the model learnt nothing")
    assert useless["recommended"] is None and all(each["gain_kept"] is None for each in useless["runs"])
    assert useful["recommended"] == "label-dp:1" and useful["runs"][0]["gain_kept"] == 1


def test_the_verdict_gives_the_price_of_pooled_labels_and_their_groups():
    none, frozen, pooled = (
        run("none", {}, 0.8),
        run("frozen", {}, 0.6),
        run("pooled", {}, 0.75, privacy=PROOF),
    )
    verdict = comparison(none, frozen, pooled, groups="As codes: ad.").verdict()
    price = none.utility("test_auc").mean - pooled.utility("test_auc").mean
    assert f"cost {price:.3f} ± 0.00" in verdict and "keep 75%" in verdict and "As codes: ad." in verdict
    assert "were not tried" in comparison(none, frozen, groups="Left out as constant: ad.").verdict()
