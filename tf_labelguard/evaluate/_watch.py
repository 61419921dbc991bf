"""Plays the partner: one who attacks what an honest training sends, and one who crafts its embeddings."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.attacks import AttackSuite, Batch, FeatureLeak, Leak, crafted_leak, feature_leaks
from tf_labelguard.attacks._catalogue import ACCUMULATED_ATTACKS
from tf_labelguard.evaluate._blueprint import Blueprint
from tf_labelguard.evaluate._plan import Settings, Split, Task
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._step_parts import Crossing
from tf_labelguard.split import ActiveParty
from tf_labelguard.tabular import Column

_TAPPED = ("embeddings", "clean", "gradients", "if_negative", "if_positive")  # As `Batch` names them.
_MOST_WAITING_BYTES = 384 * 2**20
_LEAST_BATCHES_AN_EPOCH = 4
_RARER_AN_EPOCH = 100  # Rows of the rarer class that each attack should score in an epoch.
_RARER_FOLLOWED = 600
_LEAST_FOLLOWED_IN_A_BATCH = 256
_MOST_FOLLOWED = 2_000_000  # Bounds the memory.
_PROBED_ROWS, _MOST_PROBED_COLUMNS = 10_000, 16
# The attack on the noise level has one target a batch, so it would need thousands of steps for a bound.
_CRAFTED_ATTACKS = ("constant_vectors", "large_vector")
_TARGET_SHARE, _LEAST_TARGET_RATE = 0.02, 0.05  # As `crafted_leak` has them, at the least.
_WANTED_POSITIVE_TARGETS = 200
_LEAST_CRAFTED_STEPS, _MOST_CRAFTED_STEPS = 30, 200
_HONEST_BATCHES = 16


class AttackThread(ThreadPoolExecutor):
    """Runs the attacks in order, beside the training, which waits only when it is too far ahead."""

    def __init__(self) -> None:
        super().__init__(max_workers=1)
        self._waiting: deque[Future[Any]] = deque()

    def add(self, job: Callable[[], Any], held_bytes: int = 1) -> Future[Any]:
        future = self.submit(job)
        self._waiting.append(future)
        self.wait(jobs_left=_MOST_WAITING_BYTES // held_bytes)
        return future

    def wait(self, jobs_left: int = 0) -> None:
        """Raises the error of any job that it has waited for."""
        while len(self._waiting) > jobs_left:
            self._waiting.popleft().result()


class Watch(keras.callbacks.Callback):
    """Shuffles the batches of one training on `split`, so as to know each step's rows, and attacks them.

    The figures are whole only once `thread` has done its jobs.

    Attacks on one batch get an even sample of each epoch. Those that sum over epochs follow a fixed sample
    of the examples through every batch. Both samples grow until they hold enough of the rarer class.
    """

    def __init__(
        self, split: Split, settings: Settings, seed: int, attacks: Sequence[str], thread: AttackThread
    ) -> None:
        super().__init__()
        self.split, self._seed, self._thread = split, seed, thread
        self.suite = AttackSuite(attacks, seed=seed)
        self._accumulated = [name for name in attacks if name in ACCUMULATED_ATTACKS and settings.epochs > 1]
        self._single_batch = [name for name in attacks if name not in ACCUMULATED_ATTACKS]

        rows, batch_size = len(split.train), settings.batch_size
        # Batches of one size are traced once. That leaves out fewer rows than there are batches.
        count = math.ceil(rows / batch_size)
        self.batches = split.train[: rows // count * count].reshape(count, -1)
        self._shuffler = np.random.default_rng([seed, 1])

        judged = split.labels[split.canaries if split.canaries.any() else split.train]
        rows_per_rarer = rows / max(min(np.sum(judged == 0), np.sum(judged == 1)), 1)
        if settings.separate_canary_run and not split.canaries.any():
            rows_per_rarer = 1  # The other run is the one that is judged.
        wanted = max(settings.attacked_rows / settings.epochs, _RARER_AN_EPOCH * rows_per_rarer)
        self._stride = max(rows // math.ceil(max(wanted, _LEAST_BATCHES_AN_EPOCH * batch_size)), 1)
        followed = max(_RARER_FOLLOWED * rows_per_rarer, rows * _LEAST_FOLLOWED_IN_A_BATCH / batch_size)
        draws = np.random.default_rng([seed, 3]).random(len(split.labels))
        self._followed = draws < min(followed, _MOST_FOLLOWED) / rows

        self.by_epoch: list[dict[str, float]] = []
        self.canaries_by_epoch: list[dict[str, Leak]] = []
        self._epoch_start = 0
        self._tapped = [tf.Variable(0.0, trainable=False, shape=tf.TensorShape(None)) for _ in _TAPPED]
        self._latest, self._latest_canaries = _LatestRows(), _LatestRows()

    def tap(self, crossing: Crossing) -> None:
        """An observer of the guard, which keeps what crossed the cut in the latest step."""
        candidates = crossing.candidates() if crossing.candidates else []
        matrices = crossing.embeddings, crossing.clean, crossing.sent, *candidates
        for variable, matrix in zip(self._tapped, matrices, strict=False):
            variable.assign(tf.cast(matrix, tf.float32))

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.batches = self._shuffler.permutation(self.batches.ravel()).reshape(self.batches.shape)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        rows, is_sampled = self.batches[batch], batch % self._stride == 0
        canaries, followed = self.split.canaries[rows], self._followed[rows]
        arrays = {name: x.numpy() for name, x in zip(_TAPPED, self._tapped, strict=True) if tf.rank(x)}
        arrays |= {"ids": rows, "labels": self.split.labels[rows], "canaries": canaries}

        def attack() -> None:
            if self._accumulated and followed.any():
                sample = Batch(**{name: array[followed] for name, array in arrays.items()})
                self.suite.observe(sample, only=self._accumulated)
            if is_sampled:
                self.suite.observe(Batch(**arrays), only=self._single_batch)

        if self._accumulated or is_sampled:
            self._thread.add(attack, sum(array.nbytes for array in arrays.values()))
        if np.isfinite(arrays["gradients"].sum() + arrays["embeddings"].sum()):
            probed = rows, arrays["embeddings"], arrays["gradients"] * len(rows)
            self._latest.add(*probed)
            self._latest_canaries.add(*(x[canaries] for x in probed))

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._thread.add(self._score_epoch)

    def _score_epoch(self) -> None:
        leaks = self.suite.results(since=self._epoch_start)
        self.by_epoch.append({name: leak.auc for name, leak in leaks.items()})
        if self.split.canaries.any():
            self.canaries_by_epoch.append(self.suite.results(since=self._epoch_start, canaries=True))
        self._epoch_start = self.suite.batches

    def feature_leaks(self, task: Task) -> dict[str, FeatureLeak]:
        """How well the latest gradients show our own columns. Those that the shadow reads come first."""
        names = list(dict.fromkeys([*task.columns_of(task.shadow), *task.columns_of(task.own)]))
        values = {name: _probed_values(task.table.columns[name]) for name in names[:_MOST_PROBED_COLUMNS]}
        return self._latest.probe(values, self._seed)

    def label_leak_through_features(self, task: Task) -> dict[str, FeatureLeak]:
        """A canary's true label never entered training, so only our own features can have carried it."""
        return self._latest_canaries.probe({"(the label)": task.labels} if task.own else {}, self._seed)


class _LatestRows:
    """The row numbers, embeddings and gradients of the last few thousand rows."""

    def __init__(self) -> None:
        self._parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._count = 0

    def add(self, rows: np.ndarray, embeddings: np.ndarray, gradients: np.ndarray) -> None:
        if len(rows):
            self._parts.append((rows, embeddings, gradients))
            self._count += len(rows)
            while self._count - len(self._parts[0][0]) >= _PROBED_ROWS:
                self._count -= len(self._parts.pop(0)[0])

    def probe(self, features: Mapping[str, np.ndarray], seed: int) -> dict[str, FeatureLeak]:
        if not self._parts or not features:
            return {}
        rows, embeddings, gradients = (np.concatenate(part) for part in zip(*self._parts, strict=True))
        values = {name: column[rows] for name, column in features.items()}
        return feature_leaks(gradients, values, embeddings=embeddings, ids=rows, seed=seed)


def _probed_values(column: Column) -> np.ndarray:
    """Categories become two sides, even if they are IDs: the commonest, up to half the rows, and the rest."""
    if column.kind != "categorical":
        return column.values
    codes = column.values.astype(np.intp) + 1
    counts = np.bincount(codes)
    order = np.argsort(-counts, kind="stable")
    kept = 1 + int(np.argmin(np.abs(np.cumsum(counts[order]) - len(codes) / 2)))
    return np.isin(codes, order[:kept])


def crafted_leaks(
    blueprint: Blueprint, split: Split, guard: Guard, batch_size: int, seed: int
) -> dict[str, Leak]:
    """Each attack meets a new head, where it gains most. It sees the cut's float tensors as one matrix."""
    keras.utils.set_random_seed(seed)
    model = blueprint.assemble(guard=guard)
    partner, party = model.partner_side(), ActiveParty(model, optimizer=blueprint.optimizer())
    first_weights, size = model.head.get_weights(), min(batch_size, len(split.train))
    count, batches = min(len(split.train) // size, _HONEST_BATCHES), []
    for rows in np.random.default_rng([seed, 4]).choice(split.train, (count, size), replace=False):
        features = {name: tf.constant(array) for name, array in blueprint.features(rows).items()}
        cut = [x.numpy() for x in tf.nest.flatten(partner.run(partner.argument(features), training=False)[0])]
        batches.append((_joined(cut), split.labels[rows, None], cut, [features[x] for x in model.own_inputs]))

    def send(embeddings: np.ndarray, labels: np.ndarray, cut: list[np.ndarray], own: Any) -> np.ndarray:
        parts = iter(np.hsplit(embeddings, np.cumsum([x[0].size for x in cut if x.dtype.kind == "f"])))
        crafted = [next(parts).reshape(x.shape) if x.dtype.kind == "f" else x for x in cut]  # Masks stay.
        return _joined(party.train_step(crafted, labels, features=own))

    rate = max(min(split.positive_rate, 1 - split.positive_rate), _LEAST_TARGET_RATE)
    steps = math.ceil(_WANTED_POSITIVE_TARGETS / (size * _TARGET_SHARE * rate))
    steps = min(max(steps, _LEAST_CRAFTED_STEPS), _MOST_CRAFTED_STEPS)
    leaks = {}
    for attack in _CRAFTED_ATTACKS:
        if leak := crafted_leak(attack, send, itertools.islice(itertools.cycle(batches), steps), seed=seed):
            leaks[attack] = leak
        model.head.set_weights(first_weights)
    return leaks


def _joined(cut: Sequence[np.ndarray | None]) -> np.ndarray:
    return np.hstack([x.reshape(len(x), -1) for x in cut if x is not None and x.dtype.kind == "f"])
