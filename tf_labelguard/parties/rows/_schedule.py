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

from tf_labelguard.parties.rows._ids import BUCKETS, IdSet, buckets_of, is_test, is_validation
from tf_labelguard.parties.rows._spool import Spool
from tf_labelguard.parties.wire._protocol import Message
from tf_labelguard.tabular import Table

_BLOCK_ROWS = 2**17
_BATCHES_IN_BLOCK = 8
_ENOUGH_HELD_OUT = 1_000_000


class Use(enum.IntEnum):
    """What a row or a step is for. Only training gives a gradient."""

    TRAINING = 0
    VALIDATION = 1
    TEST = 2


def shuffled(count: int, seed: bytes, purpose: str) -> np.ndarray:
    """An order of so many items. It comes from a hash, so two companies' NumPy versions need not agree."""
    keys = np.frombuffer(hashlib.shake_128(seed + purpose.encode()).digest(8 * count), "<u8")
    return np.argsort(keys, kind="stable")


class Schedule:
    """Each epoch's training and validation steps, and then the test steps. Batches are of even size.

    Attributes:
        epochs: Lowered when a run stops early.
    """

    def __init__(self, plan: Message, examples: IdSet) -> None:
        self.examples, self.epochs, self._plan = examples, plan.epochs, plan
        self.blocks, block_rows = 1, max(_BLOCK_ROWS, _BATCHES_IN_BLOCK * plan.batch_size)
        while self.blocks < BUCKETS and len(examples) > self.blocks * block_rows:
            self.blocks *= 2

        self._rows = np.zeros((len(Use), self.blocks), int)  # By use and block, as the batches are.
        for numbers in examples.chunks():
            np.add.at(self._rows, (self._uses(numbers), buckets_of(numbers) * self.blocks // BUCKETS), 1)
        self._batches = -(-self._rows // plan.batch_size)
        for use in (Use.VALIDATION, Use.TEST):
            self._batches[use] *= np.cumsum(self._rows[use]) - self._rows[use] < _ENOUGH_HELD_OUT
        self._training_batches, validation_batches, self._test_batches = self._batches.sum(axis=1).tolist()
        self.steps_per_epoch: int = self._training_batches + validation_batches
        self.training_rows = int(self._rows[Use.TRAINING].sum())
        self._block_batches = functools.lru_cache(1)(self._split_block)

    @property
    def first_test_step(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def steps(self) -> int:
        return self.first_test_step + self._test_batches

    @property
    def training_steps(self) -> int:
        return self.epochs * self._training_batches

    @property
    def is_even(self) -> bool:
        """Hashes fill the blocks evenly. Numbers that a partner made up could give tiny batches."""
        mean = len(self.examples) / self.blocks
        fits = self._rows[Use.TRAINING].min() > mean / 2 and self._rows.sum(axis=0).max() < 2 * mean
        return bool(fits) and self._test_batches > 0

    def span(self, block: int) -> tuple[int, int]:
        """Where the block starts and stops among the examples."""
        return int(self._rows[:, :block].sum()), int(self._rows[:, : block + 1].sum())

    def numbers(self, block: int) -> np.ndarray:
        return self.examples.read(*self.span(block))

    def positions(self, use: Use, block: int) -> np.ndarray:
        """Those of the block's rows that have this use."""
        return np.flatnonzero(self._uses(self.numbers(block)) == use)

    def training_numbers(self) -> Iterator[np.ndarray]:
        """Every training row once, in parts."""
        return (self.numbers(block)[self.positions(Use.TRAINING, block)] for block in range(self.blocks))

    def batch(self, step: int) -> tuple[Use, int, np.ndarray]:
        """The step's use, its block, and its rows' positions in that block."""
        epoch, index = divmod(step, self.steps_per_epoch)
        use, blocks = Use.TRAINING, np.arange(self.blocks)
        if step >= self.first_test_step:
            use, epoch, index = Use.TEST, 0, step - self.first_test_step
        elif index >= self._training_batches:
            use, index = Use.VALIDATION, index - self._training_batches
        else:
            blocks = shuffled(self.blocks, self._plan.order_seed, f"blocks {epoch}")
        ends = np.cumsum(self._batches[use, blocks])
        place = np.searchsorted(ends, index, "right")
        block, from_the_end = int(blocks[place]), index - ends[place]
        return use, block, self._block_batches(use, epoch, block)[from_the_end]

    def _uses(self, numbers: np.ndarray) -> np.ndarray:
        held_out = [is_test(numbers), is_validation(numbers) & self._plan.validates]
        return np.select(held_out, [Use.TEST, Use.VALIDATION], Use.TRAINING)

    def _split_block(self, use: Use, epoch: int, block: int) -> list[np.ndarray]:
        positions, seed = self.positions(use, block), self._plan.order_seed
        if use is Use.TRAINING:
            positions = positions[shuffled(len(positions), seed, f"epoch {epoch} block {block}")]
        return np.array_split(positions, self._batches[use, block])


class Batch(NamedTuple):
    """`labels` has a column for each label and weight, and `groups` the tokens for pooled labels."""

    use: Use
    numbers: np.ndarray
    inputs: dict[str, np.ndarray]
    labels: np.ndarray
    groups: dict[str, np.ndarray]


class Batches:
    """Gives each step's rows from the spool. `tokens` gives the groups of a span of the examples."""

    def __init__(
        self,
        spool: Spool,
        schedule: Schedule,
        encode: Callable[[Table], dict[str, np.ndarray]],
        tokens: Callable[[int, int], dict[str, np.ndarray]] = lambda start, stop: {},
    ) -> None:
        self._spool, self._schedule, self._encode, self._tokens = spool, schedule, encode, tokens
        self._held: dict[int, Batch] = {}
        self.of_step = functools.lru_cache(1)(lambda step: self._take(*schedule.batch(step)))

    def training_blocks(self) -> Iterator[Batch]:
        """Every training row once, in the order of their numbers."""
        for block in range(self._schedule.blocks):
            yield self._take(Use.TRAINING, block, self._schedule.positions(Use.TRAINING, block))

    def _take(self, use: Use, block: int, positions: np.ndarray) -> Batch:
        if block not in self._held:
            self._held.clear()  # Frees the last block before the next is read.
            numbers, groups = self._schedule.numbers(block), self._tokens(*self._schedule.span(block))
            inputs = self._encode(self._spool.features(numbers))
            self._held[block] = Batch(use, numbers, inputs, self._spool.labels(numbers), groups)
        whole = self._held[block]
        inputs = {name: values.take(positions, axis=0) for name, values in whole.inputs.items()}
        groups = {name: tokens[positions] for name, tokens in whole.groups.items()}
        return Batch(use, whole.numbers[positions], inputs, whole.labels[positions], groups)
