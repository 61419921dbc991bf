"""Which rows each step holds. It follows from the plan and the IDs alone, and no label enters.

The examples are cut into blocks by their numbers. So a block is a random sample, and a party holds one in
memory at a time.
"""

import enum
import functools
import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tf_labelguard.parties.rows._ids import BUCKETS, IdSet, is_test, is_validation
from tf_labelguard.parties.rows._spool import Spool
from tf_labelguard.parties.wire._protocol import Message
from tf_labelguard.tabular import Table

_BLOCK_ROWS = 2**17
_BATCHES_IN_BLOCK = 8
_ENOUGH_HELD_OUT = 1_000_000


class Use(enum.Enum):
    """What a step is for. Only training gives a gradient."""

    TRAINING = enum.auto()
    VALIDATION = enum.auto()
    TEST = enum.auto()


def _shuffled(count: int, seed: bytes, purpose: str) -> np.ndarray:
    """By a hash, so that two companies' NumPy versions need not agree."""
    keys = np.frombuffer(hashlib.shake_128(seed + purpose.encode()).digest(8 * count), "<u8")
    return np.argsort(keys, kind="stable")


def _locate(index: int, counts: np.ndarray) -> tuple[int, int]:
    """Which of several stretches of these lengths holds `index`, and where in it."""
    ends = np.cumsum(counts)
    place = int(np.searchsorted(ends, index, "right"))
    return place, index - int(ends[place] - counts[place])


class Schedule:
    """Each epoch's training and validation steps, and then the test steps. Batches are of even size.

    Attributes:
        epochs: Lowered when a run stops early.
    """

    def __init__(self, plan: Message, examples: IdSet) -> None:
        self.examples, self.epochs = examples, plan.epochs
        self._seed, self._validates, blocks = plan.order_seed, plan.validates, 1
        while blocks < BUCKETS and len(examples) > blocks * max(
            _BLOCK_ROWS, _BATCHES_IN_BLOCK * plan.batch_size
        ):
            blocks *= 2

        def by_block(counts: np.ndarray) -> np.ndarray:
            return counts.reshape(blocks, -1).sum(axis=1)

        def held_out_batches(sizes: np.ndarray) -> np.ndarray:
            return -(-sizes // plan.batch_size) * (np.cumsum(sizes) - sizes < _ENOUGH_HELD_OUT)

        self._sizes, tested = by_block(examples.counts), by_block(examples.test_counts)
        validated = by_block(examples.validation_counts) * plan.validates
        self._training_sizes = self._sizes - tested - validated
        self._batches = {
            Use.TRAINING: -(-self._training_sizes // plan.batch_size),
            Use.VALIDATION: held_out_batches(validated),
            Use.TEST: held_out_batches(tested),
        }
        self._counts = {use: int(batches.sum()) for use, batches in self._batches.items()}
        self.steps_per_epoch = self._counts[Use.TRAINING] + self._counts[Use.VALIDATION]
        self.training_rows = int(self._training_sizes.sum())
        self._block_batches = functools.lru_cache(1)(self._split_block)

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch + self._counts[Use.TEST]

    @property
    def training_steps(self) -> int:
        return self.epochs * self._counts[Use.TRAINING]

    @property
    def is_even(self) -> bool:
        """Hashes fill the blocks evenly. Numbers that a partner made up could give tiny batches."""
        mean = len(self.examples) / len(self._sizes)
        fits = self._training_sizes.min() > mean / 2 and self._sizes.max() < 2 * mean
        return bool(fits) and self._counts[Use.TEST] > 0

    def span(self, block: int) -> tuple[int, int]:
        """Where the block starts and stops among the examples."""
        return int(self._sizes[:block].sum()), int(self._sizes[: block + 1].sum())

    def numbers(self, block: int) -> np.ndarray:
        return self.examples.read(*self.span(block))

    def is_training(self, numbers: np.ndarray) -> np.ndarray:
        return ~is_test(numbers) & ~(is_validation(numbers) & self._validates)

    def training_numbers(self) -> Iterator[np.ndarray]:
        """Every training row once, in parts."""
        return (numbers[self.is_training(numbers)] for numbers in map(self.numbers, range(len(self._sizes))))

    def batch(self, step: int) -> tuple[Use, int, np.ndarray]:
        """The step's use, its block, and its rows' positions in that block."""
        epoch, index = divmod(step, self.steps_per_epoch)
        use, blocks = Use.TRAINING, np.arange(len(self._sizes))
        if epoch >= self.epochs:
            use, epoch, index = Use.TEST, 0, step - self.epochs * self.steps_per_epoch
        elif index >= self._counts[Use.TRAINING]:
            use, index = Use.VALIDATION, index - self._counts[Use.TRAINING]
        else:
            blocks = _shuffled(len(blocks), self._seed, f"blocks {epoch}")
        place, index = _locate(index, self._batches[use][blocks])
        return use, int(blocks[place]), self._block_batches(use, epoch, int(blocks[place]))[index]

    def _split_block(self, use: Use, epoch: int, block: int) -> list[np.ndarray]:
        chosen = {Use.TRAINING: self.is_training, Use.VALIDATION: is_validation, Use.TEST: is_test}[use]
        positions = np.flatnonzero(chosen(self.numbers(block)))
        if use is Use.TRAINING:
            positions = positions[_shuffled(len(positions), self._seed, f"epoch {epoch} block {block}")]
        return np.array_split(positions, self._batches[use][block])


class Batch(NamedTuple):
    """`labels` has a column for each label and weight, and `groups` the tokens for pooled labels."""

    use: Use
    numbers: np.ndarray
    inputs: dict[str, np.ndarray]
    labels: np.ndarray
    groups: dict[str, np.ndarray]

    def take(self, use: Use, positions: np.ndarray) -> "Batch":
        inputs = {name: values.take(positions, axis=0) for name, values in self.inputs.items()}
        groups = {name: tokens[positions] for name, tokens in self.groups.items()}
        return Batch(use, self.numbers[positions], inputs, self.labels[positions], groups)


class Batches:
    """Gives each step's rows from the spool. `tokens` gives the groups of a span of the examples."""

    def __init__(
        self,
        spool: Spool,
        schedule: Schedule,
        encode: Callable[[Table], dict[str, np.ndarray]],
        tokens: Callable[[int, int], dict[str, np.ndarray]] | None = None,
    ) -> None:
        self.schedule, self._spool, self._encode, self._tokens = schedule, spool, encode, tokens
        self._held: dict[int, Batch] = {}

    def __getitem__(self, step: int) -> Batch:
        use, block, positions = self.schedule.batch(step)
        if block not in self._held:
            self._held.clear()  # Frees the last block before the next is read.
            spool, numbers = self._spool, self.schedule.numbers(block)
            inputs = self._encode(spool.features(numbers))
            groups = self._tokens(*self.schedule.span(block)) if self._tokens else {}
            self._held[block] = Batch(use, numbers, inputs, spool.labels(numbers), groups)
        return self._held[block].take(use, positions)
