import numpy as np
import pytest
from attacks.stand_ins import World, attack, isotropic, max_norm, pure_noise, randomised, sum_kl, unguarded

from tf_labelguard.attacks import ATTACKS, AttackSuite, Batch, leak_report


def rows_scored(leak):
    return leak.positives + leak.negatives


@pytest.mark.parametrize(
    ("name", "broken", "least", "holding", "most"),
    [
        ("neighbour", unguarded, 0.99, sum_kl(64), 0.65),
        ("cluster", unguarded, 0.99, sum_kl(64), 0.65),
        ("probe", sum_kl(0), 0.98, randomised(0.6), 0.64),
        ("informed", sum_kl(4), 0.85, isotropic(5), 0.57),
    ],
)
def test_breaks_one_guard_and_not_another(name, broken, least, holding, most):
    def on_canaries(guard):
        return attack([name], guard, World(canary_share=0.5), batches=14).results(canaries=True)[name].auc

    assert on_canaries(broken) > least
    assert on_canaries(holding) < most


def test_completion_reads_features_and_not_canaries():
    suite = attack(["completion"], pure_noise, World(signal=2, canary_share=0.2))
    assert suite.results()["completion"].auc > 0.72
    on_canaries = suite.results(canaries=True)["completion"]
    assert on_canaries.auc < on_canaries.chance


@pytest.mark.parametrize(("name", "given"), [("neighbour", 20), ("completion", 40), ("probe", 1500)])
def test_known_rows_are_never_scored_even_when_they_return(name, given):
    rows = World().draw(3000)
    batch, suite = Batch(rows["clean"], **rows, ids=np.arange(3000)), AttackSuite([name])
    suite.observe(batch)
    assert rows_scored(suite.results()[name]) == 3000 - given
    suite.observe(batch)
    assert rows_scored(suite.results(since=1)[name]) == 3000 - given


def test_known_rows_are_renewed_as_the_model_drifts():
    suite = AttackSuite(["neighbour"])
    for seed in (0, 1):
        world = World(seed=seed)
        for _ in range(12):
            rows = world.draw(256)
            suite.observe(Batch(rows["clean"], rows["labels"]))
    assert suite.results(since=17)["neighbour"].auc > 0.99


def test_probe_trains_on_six_batches_and_scores_the_rest():
    assert not attack(["probe"], unguarded, batches=6).results()
    assert rows_scored(attack(["probe"], unguarded, batches=8).results()["probe"]) == 2 * 512


def test_probe_finds_a_leak_that_only_the_embedding_unlocks():
    rng = np.random.default_rng(0)
    embeddings, labels = rng.normal(size=(6000, 16)), rng.random(6000) < 0.3
    gradients = (labels - 0.5)[:, None] * embeddings @ rng.normal(size=(16, 16)) + 3 * rng.normal(
        size=(6000, 16)
    )
    assert leak_report(gradients, labels, attacks=["probe"])["probe"] < 0.55
    assert leak_report(gradients, labels, embeddings=embeddings, attacks=["probe"])["probe"] > 0.95


def test_probe_survives_embeddings_that_come_and_go():
    world, suite = World(), AttackSuite(["probe"])
    for step in range(10):
        rows = world.draw(512)
        suite.observe(
            Batch(rows["clean"], rows["labels"], embeddings=rows["embeddings"] if step % 3 else None)
        )
    assert suite.results()["probe"].auc > 0.99


def over_epochs(guard, epochs, ids=None, redraw=True):
    world, suite = World(), AttackSuite(["spectral", "accumulated"])
    rows, ids = world.draw(4096), np.arange(4096) if ids is None else ids
    once = guard(rows, world.rng)
    for _ in range(epochs):
        for part in world.rng.permutation(4096).reshape(8, 512):
            sent = (
                guard({key: value[part] for key, value in rows.items()}, world.rng) if redraw else once[part]
            )
            suite.observe(Batch(sent, rows["labels"][part], ids=ids[part]))
    return suite.results()


def test_fresh_noise_averages_away_and_a_label_drawn_once_does_not():
    fresh = over_epochs(sum_kl(4), 8)
    assert fresh["spectral"].auc < 0.65 < 0.75 < fresh["accumulated"].auc
    assert rows_scored(fresh["accumulated"]) == 4096
    assert over_epochs(randomised(0.6), 8, redraw=False)["accumulated"].auc < 0.63


def test_accumulated_waits_for_repeats():
    assert list(over_epochs(unguarded, 1)) == ["spectral"]


@pytest.mark.parametrize(
    "ids", [np.arange(4096).astype(str), np.arange(4096).astype("S"), -np.arange(4096) << 40]
)
def test_ids_of_any_kind(ids):
    assert over_epochs(max_norm, 2, ids) == over_epochs(max_norm, 2)


def test_accumulated_does_not_depend_on_when_results_are_asked():
    world, often, once = World(), AttackSuite(["accumulated"]), AttackSuite(["accumulated"])
    for _ in range(10):
        rows = world.draw(200)
        batch = Batch(max_norm(rows, world.rng), rows["labels"], ids=world.rng.integers(0, 900, 200))
        often.observe(batch)
        often.results()
        once.observe(batch)
    assert often.results() == once.results() != {}


@pytest.mark.parametrize("keep", [0.6, 0.73, 1.0])
def test_informed_reaches_the_keep_probability(keep):
    suite = attack(["informed"], randomised(keep), World(canary_share=0.5), batches=40)
    leak = suite.results(canaries=True)["informed"]
    assert abs(leak.auc - keep) < leak.chance - 0.5


@pytest.mark.parametrize("guard", [max_norm, sum_kl(0), sum_kl(64), isotropic(0.5)])
def test_no_attack_beats_the_informed_one_on_canaries(guard):
    leaks = attack(None, guard, World(canary_share=0.5), batches=12).results(canaries=True)
    assert leaks["informed"].auc > max(leak.auc for leak in leaks.values()) - 0.015


def test_informed_matches_the_exact_likelihood_ratio():
    world = World(width=128, canary_share=1)
    rows = world.draw(4096)
    sent = isotropic(0.5)(rows, world.rng)
    exact = ((sent - rows["if_negative"]) ** 2 - (sent - rows["if_positive"]) ** 2).sum(axis=1)
    report = leak_report(sent, **rows, attacks=["informed"], custom={"exact": lambda *_: exact})
    assert report["informed"] == pytest.approx(report["exact"], abs=0.015)


@pytest.mark.parametrize("parallel", [False, True])
def test_informed_keeps_a_rows_own_label_out_of_its_score(parallel):
    # With two positives a batch, class variances fitted in sample would single them out.
    def blind(rows, rng):
        return rows["if_negative"] * rng.normal(size=(64, 1)) * 9 if parallel else pure_noise(rows, rng)

    world = World(width=128, rate=0.03, canary_share=1)
    leak = attack(["informed"], blind, world, batches=300, rows=64).results()["informed"]
    assert leak.auc < leak.chance


def test_informed_remembers_a_rare_classs_noise():
    def negatives_only(rows, rng):
        return rows["clean"] + ~rows["labels"][:, None] * pure_noise(rows, rng)

    suite = attack(["informed"], negatives_only, World(rate=0.003, canary_share=1), batches=60, rows=256)
    assert suite.results()["informed"].auc > 0.97


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_every_attack_reads_the_same_at_any_scale(scale):
    world = World()
    rows = {**world.draw(2400), "ids": np.arange(2400) % 1200, "canaries": None}
    rows["gradients"] = sum_kl(4)(rows, world.rng)
    floats = ("gradients", "clean", "embeddings", "if_negative", "if_positive")
    scaled = leak_report(**{**rows, **{name: rows[name] * scale for name in floats}})
    assert tuple(scaled) == ATTACKS
    assert scaled == pytest.approx(leak_report(**rows), abs=0.01)
