"""Several calls of stock `fit` that take turns of a few steps, so that a noisy machine slows all alike."""

import queue
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
from timing import take_turns

Fit = Callable[[keras.callbacks.Callback], object]  # Trains without end, with this callback added last.
TURN_STEPS = 5


class _Baton(keras.callbacks.Callback):
    """Holds its `fit` between turns."""

    def __init__(self) -> None:
        super().__init__()
        self.may_go_on: queue.Queue[bool] = queue.Queue()
        self.has_paused: queue.Queue[bool] = queue.Queue()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if batch % TURN_STEPS == 0:
            self.has_paused.put(True)
            self.model.stop_training = not self.may_go_on.get()

    def turn(self) -> None:
        self.may_go_on.put(True)
        self.has_paused.get(timeout=600)


def seconds_a_step(fits: Mapping[str, Fit], rounds: int, round_steps: int) -> dict[str, np.ndarray]:
    """The mean step of each round. A round should hold all periodic work, such as a monitor's attacks."""
    batons = {name: _Baton() for name in fits}
    turns = round_steps // TURN_STEPS
    with ThreadPoolExecutor(len(fits)) as pool:
        try:
            for name, fit in fits.items():
                running = pool.submit(fit, batons[name])
                while batons[name].has_paused.empty() and not running.done():
                    time.sleep(0.1)
                if running.done():
                    running.result()
                batons[name].has_paused.get()
            seconds = take_turns({name: baton.turn for name, baton in batons.items()}, (rounds + 1) * turns)
        finally:
            for baton in batons.values():
                baton.may_go_on.put(False)
    return {name: each.reshape(-1, turns)[1:].sum(1) / round_steps for name, each in seconds.items()}
