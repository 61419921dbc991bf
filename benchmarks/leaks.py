"""What the default sumKL guard leaks and costs: `leaks.py [bound|cost|crafted]...`."""

import sys
from collections.abc import Iterator

import keras
import numpy as np
import public_data
from markdown_table import print_header, print_row

import tf_labelguard as lg
from tf_labelguard import attacks, guards
from tf_labelguard.attacks._catalogue import ACCUMULATED_ATTACKS, EMBEDDING_ATTACKS
from tf_labelguard.evaluate import Task
from tf_labelguard.evaluate._blueprint import table_blueprint
from tf_labelguard.evaluate._plan import Settings
from tf_labelguard.evaluate._training import Experiment
from tf_labelguard.evaluate._watch import AttackThread, Watch
from tf_labelguard.reference import WideAndDeep

STRENGTHS = ("sum-kl:0.16", "sum-kl:0.64")
SEEDS = (0, 1, 2)


def adult() -> Task:
    partner = ["workclass", "fnlwgt", "race", "native-country"]
    return Task.of(public_data.adult(), "income", positive=">50K", partner=partner)


def bound() -> None:
    """The strongest attack on the gradients of canaries, of all that we ship.

    Over several epochs each sighting has less signal than in one, so only the attacks that sum are run.
    """
    epochs = (1, 6, 20)
    print_header("Data", "Guard", "Bound", *(f"{count} epoch{'s' * (count > 1)}" for count in epochs))
    for name, task in (("MovieLens", public_data.movielens()), ("Adult", adult())):
        split = task.split(0).with_canaries(0.2, 0)
        blueprint = table_blueprint(WideAndDeep(), task, split)
        for guard in STRENGTHS:
            cells = []
            for count in epochs:
                settings = Settings(epochs=count, batch_size=1024, seeds=(0,))
                names, thread = attacks.ATTACKS if count == 1 else ACCUMULATED_ATTACKS, AttackThread()
                watch = Watch(split, settings, 0, names, thread)
                watch.on_epoch_end = lambda *_: None  # No figure is wanted for each epoch.
                trial = Experiment(task, blueprint, settings, 0).train(guards.parse(guard), watch)
                thread.wait()
                leaks = watch.suite.results(canaries=True)
                worst = max(leaks.keys() - set(EMBEDDING_ATTACKS), key=lambda attack: leaks[attack].auc)
                cells.append(f"{leaks[worst].auc:.2f} ± {leaks[worst].standard_error:.2f} `{worst}`")
            print_row(name, f"`{guard}`", f"{trial.privacy['max_auc']:.2f}", *cells)


def cost() -> None:
    """MovieLens with no canaries, as the mean over the seeds."""
    task = public_data.movielens()
    split = task.split(0)
    blueprint = table_blueprint(WideAndDeep(), task, split)

    def test_auc(guard: str, epochs: int, seeds: tuple[int, ...] = SEEDS) -> float:
        settings, spec = Settings(epochs=epochs, batch_size=1024, seeds=seeds), guards.parse(guard)
        watches = {seed: Watch(split, settings, seed, (), AttackThread()) for seed in seeds}
        trials = [Experiment(task, blueprint, settings, seed).train(spec, watches[seed]) for seed in seeds]
        return np.mean([trial.utility.test_auc for trial in trials])

    print_header("Guard", "Test AUC after 6 epochs", "Gain kept")
    aucs = {guard: test_auc(guard, 6, SEEDS[:1]) for guard in ("none", "frozen")}
    aucs |= {guard: test_auc(guard, 6) for guard in STRENGTHS}
    for guard, auc in aucs.items():
        gain = (auc - aucs["frozen"]) / (aucs["none"] - aucs["frozen"])
        print_row(f"`{guard}`", f"{auc:.3f}", f"{gain:.0%}")


def crafted_run(attack: str, floor: float | None) -> attacks.Leak | None:
    """A new head, and random embeddings. Under the level attack they lie where the head is flat."""
    keras.utils.set_random_seed(0)
    rng, is_level = np.random.default_rng(0), attack == "noise_level"
    last = keras.layers.Dense(1, bias_initializer=keras.initializers.Constant(-1.4))
    layers = [keras.Input([32]), keras.layers.ReLU(), keras.layers.Dense(32, "relu"), last]
    party = lg.ActiveParty(keras.Sequential(layers), guard=lg.SumKLNoise(noise_floor=floor))

    def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rows, steps = (256, 1500) if is_level else (1024, 100)
        for _ in range(steps):
            embeddings = rng.normal(-9 if is_level else 0, 1, (rows, 32)).astype("float32")
            yield embeddings, rng.random(rows) < 0.2

    return attacks.crafted_leak(attack, party.train_step, batches())


def crafted() -> None:
    print_header("Attack", "`noise_floor=64`", "Default")
    for attack in attacks.CRAFTED_ATTACKS:
        leaks = filter(None, (crafted_run(attack, floor) for floor in (64, None)))
        print_row(f"`{attack}`", *(f"{leak.auc:.2f} ± {leak.standard_error:.2f}" for leak in leaks))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (bound, cost, crafted)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
