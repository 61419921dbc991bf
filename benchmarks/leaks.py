"""What sumKL leaks to the strongest attackers: `leaks.py [honest|crafted|cost|level]...`.

It compares the default with a floor of twice the cut's width, which clips nothing.
"""

import sys
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import public_data
from markdown_table import print_header, print_row

import tf_labelguard as lg
from tf_labelguard import attacks, guards
from tf_labelguard.attacks._leak import measure
from tf_labelguard.evaluate import Task
from tf_labelguard.evaluate._blueprint import table_blueprint
from tf_labelguard.evaluate._canaries import CanaryPlan, with_canaries
from tf_labelguard.evaluate._results import Settings
from tf_labelguard.evaluate._training import train
from tf_labelguard.reference import WideAndDeep

FLOORS = {258: "Floor alone", None: "Default"}
SETTINGS = Settings(epochs=6, batch_size=1024, seeds=(0,))
NAMES = ["spectral", "jacobian", "informed", "accumulated", "accumulated_jacobian", "accumulated_informed"]


def adult() -> Task:
    partner = ["workclass", "fnlwgt", "race", "native-country"]
    return Task.of(public_data.adult(), "income", positive=">50K", partner=partner)


class EveryBatch:
    """Gives the attacks every row of every step."""

    def __init__(self, split: Any) -> None:
        self.split, self.suite = split, attacks.AttackSuite(NAMES)

    def observe(self, rows: np.ndarray, traffic: Any) -> None:
        arrays = traffic._asdict()
        known = {"ids": rows, "canaries": self.split.canaries[rows]}
        self.suite.observe(attacks.Batch(arrays.pop("sent"), self.split.labels[rows], **arrays, **known))

    def end_epoch(self) -> None:
        pass


def honest() -> None:
    found = {}
    for name, task in (("MovieLens", public_data.movielens()), ("Adult", adult())):
        split = with_canaries(task.split(0), CanaryPlan(0.1), 0)
        blueprint = table_blueprint(WideAndDeep(), task, split)
        for floor in FLOORS:
            watch = EveryBatch(split)
            options = {"watch": watch, "guard_options": {"noise_floor": floor}}
            utility = train(blueprint, split, guards.parse("sum-kl"), SETTINGS, 0, **options).utility
            print(f"{name}, floor {floor}: test AUC {utility.test_auc:.3f}")
            found[f"{name}, {FLOORS[floor].lower()}"] = watch.suite.results(canaries=True)
    print_header("Attack", *found)
    for attack in NAMES:
        print_row(f"`{attack}`", *(f"{leaks[attack].auc:.2f}" for leaks in found.values()))
    strongest = [leaks["accumulated_informed"] for leaks in found.values()]
    print_row(
        "Its share of positives at 1% false positives", *(f"{x.tpr_at_1pct_fpr:.0%}" for x in strongest)
    )
    print_row("Its lower bound on ε", *(f"{x.epsilon_lower:.1f}" for x in strongest))
    errors = (max(leak.standard_error for leak in leaks.values()) for leaks in found.values())
    print_row("Largest standard error", *(f"{error:.3f}" for error in errors))


def cost() -> None:
    task = public_data.movielens()
    split = task.split(0)
    blueprint = table_blueprint(WideAndDeep(), task, split)

    def test_auc(guard: str, **options: Any) -> float:
        return train(
            blueprint, split, guards.parse(guard), SETTINGS, 0, guard_options=options
        ).utility.test_auc

    best, frozen = test_auc("none"), test_auc("frozen")
    guarded = {name: test_auc("sum-kl", noise_floor=floor) for floor, name in FLOORS.items()}
    print_header("Guard", "Test AUC", "Gain kept")
    for name, auc in {"None": best, **guarded, "No gradient": frozen}.items():
        print_row(name, f"{auc:.3f}", f"{(auc - frozen) / (best - frozen):.0%}")


def crafted_run(blueprint: Any, split: Any, attack: str, floor: int | None, seed: int) -> attacks.Leak | None:
    """One epoch from the start. The partner trains its half on the rows that it sent honestly."""
    keras.utils.set_random_seed(seed)
    model = blueprint.assemble(guard="sum-kl", noise_floor=floor, seed=seed)
    active, passive = lg.ActiveParty(model), lg.PassiveParty(model.partner)

    def batches() -> Iterator[tuple[np.ndarray, ...]]:
        order = np.random.default_rng(seed).permutation(split.train)
        for rows in order[: len(order) // 1024 * 1024].reshape(-1, 1024):
            embeddings = passive.embed([array[rows] for array in blueprint.inputs.values()])
            yield embeddings, split.labels[rows], embeddings

    def send(embeddings: np.ndarray, labels: np.ndarray, honest_embeddings: np.ndarray) -> np.ndarray:
        gradient = active.train_step(embeddings, labels)
        passive.apply(gradient * (embeddings == honest_embeddings).all(axis=1, keepdims=True))
        return gradient

    return attacks.crafted_leak(attack, send, batches(), seed=seed)


def crafted() -> None:
    task = public_data.movielens()
    split = task.split(0)
    blueprint = table_blueprint(WideAndDeep(), task, split)
    print_header("Attack", "Guard", "First seed", "Second seed")
    for attack in attacks.CRAFTED_ATTACKS:
        for floor, name in FLOORS.items():
            leaks = [crafted_run(blueprint, split, attack, floor, seed) for seed in range(2)]
            print_row(f"`{attack}`", name, *(f"{x.auc:.2f} ± {x.standard_error:.2f}" for x in leaks if x))


def auc_of_the_level(rows: int, other_rows_scale: float) -> float:
    """One row a batch has a saturated prediction, and the partner reads its label from the noise's size."""
    rng = np.random.default_rng(0)
    sizes, truth = [], []
    for _ in range(1000):
        labels = rng.random(rows) < 0.2
        gradients = other_rows_scale * (0.2 - labels)[:, None] * rng.normal(1, 0.3, (rows, 32))
        gradients[0] = 1000 * (1e-6 - labels[0]) * rng.normal(size=32)
        sizes.append(np.linalg.norm(lg.ops.sum_kl_noise(gradients, labels)))
        truth.append(labels[0])
    return measure(np.array(sizes), np.array(truth)).auc


def level() -> None:
    batches = (64, 256, 1024)
    print_header("The other rows' gradients", *(f"Batch {rows:,}" for rows in batches))
    for name, scale in (("Are similar", 1.0), ("Are zero", 0.0)):
        print_row(name, *(f"{auc_of_the_level(rows, scale):.2f}" for rows in batches))


if __name__ == "__main__":
    for part in sys.argv[1:] or ("honest", "crafted", "cost", "level"):
        {"honest": honest, "crafted": crafted, "cost": cost, "level": level}[part]()
