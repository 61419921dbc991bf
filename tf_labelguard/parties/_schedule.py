"""Which rows each step holds. It follows from the plan and the IDs alone, and no label enters.

The examples are cut into blocks, and a party holds one block in memory at a time.
"""

import functools
import hashlib
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from tf_labelguard.parties._ids import BUCKETS, IdSet, hash_texts, is_test
from tf_labelguard.parties._spool import Spool

_BLOCK_ROWS = 2**17
_LEAST_BATCHES_IN_BLOCK = 4
_ENOUGH_TEST_ROWS = 1_000_000


def _shuffled(count: int, seed: bytes, purpose: str) -> np.ndarray:
    """By a hash, so that two companies' NumPy versions need not agree."""
    keys = np.frombuffer(hashlib.shake_128(seed + purpose.encode()).digest(8 * count), "<u8")
    return np.argsort(keys, kind="stable")


def _batch_count(rows: Any, batch_size: int) -> Any:
    return -(-rows // batch_size)


def _locate(index: int, counts: np.ndarray) -> tuple[int, int]:
    """Which of several runs of these lengths holds `index`, and where in it."""
    ends = np.cumsum(counts)
    place = int(np.searchsorted(ends, index, "right"))
    return place, index - int(ends[place] - counts[place])


class BatchSchedule(Protocol):
    """A batch is a block and positions in it. Batches are of even size, so none is tiny."""

    rows: int
    steps: int
    test_batches: int
    training_rows: int

    def numbers(self, block: int) -> np.ndarray:
        """The ID numbers of the block's rows."""

    def draw_ids(self, block: int) -> np.ndarray:
        """The int64 that keys each of those rows' label draw."""

    def train(self, step: int) -> tuple[int, np.ndarray]: ...

    def test(self, index: int) -> tuple[int, np.ndarray]: ...

    def training_numbers(self) -> Iterator[np.ndarray]:
        """Every training row once, in parts."""


class BlockSchedule:
    """Protocol 2. A block is a range of ID numbers, so it is a random sample of the examples."""

    def __init__(self, plan: Any, examples: IdSet) -> None:
        self._seed, self._examples, blocks = plan.order_seed, examples, 1
        most_rows = max(_BLOCK_ROWS, 2 * _LEAST_BATCHES_IN_BLOCK * plan.batch_size)
        while blocks < BUCKETS and len(examples) > blocks * most_rows:
            blocks *= 2
        self._sizes = examples.counts.reshape(blocks, -1).sum(axis=1)
        test_sizes = examples.test_counts.reshape(blocks, -1).sum(axis=1)
        self._train_sizes = self._sizes - test_sizes
        self._steps = _batch_count(self._train_sizes, plan.batch_size)
        is_needed = np.cumsum(test_sizes) - test_sizes < _ENOUGH_TEST_ROWS
        self._test_batches = _batch_count(test_sizes, plan.batch_size) * is_needed
        self.rows, self.steps = len(examples), plan.epochs * int(self._steps.sum())
        self.test_batches, self.training_rows = int(self._test_batches.sum()), int(self._train_sizes.sum())
        self._train_batches = functools.lru_cache(1)(self._shuffle_block)

    @property
    def is_even(self) -> bool:
        """Hashes fill the blocks evenly. Numbers that a partner made up could give tiny batches."""
        mean = len(self._examples) / len(self._sizes)
        fits = self._train_sizes.min() > mean / 2 and self._sizes.max() < 2 * mean
        return bool(fits) and self.test_batches > 0

    def numbers(self, block: int) -> np.ndarray:
        return self._examples.read(*self.span(block))

    def span(self, block: int) -> tuple[int, int]:
        """Where the block starts and stops among the examples."""
        return int(self._sizes[:block].sum()), int(self._sizes[: block + 1].sum())

    def draw_ids(self, block: int) -> np.ndarray:
        return self.numbers(block).view("<i8")

    def train(self, step: int) -> tuple[int, np.ndarray]:
        epoch, index = divmod(step, int(self._steps.sum()))
        blocks = _shuffled(len(self._sizes), self._seed, f"blocks {epoch}")
        place, index = _locate(index, self._steps[blocks])
        return int(blocks[place]), self._train_batches(epoch, int(blocks[place]))[index]

    def test(self, index: int) -> tuple[int, np.ndarray]:
        block, index = _locate(index, self._test_batches)
        positions = np.flatnonzero(is_test(self.numbers(block)))
        return block, np.array_split(positions, self._test_batches[block])[index]

    def training_numbers(self) -> Iterator[np.ndarray]:
        return (numbers[~is_test(numbers)] for numbers in map(self.numbers, range(len(self._sizes))))

    def _shuffle_block(self, epoch: int, block: int) -> list[np.ndarray]:
        positions = np.flatnonzero(~is_test(self.numbers(block)))
        order = _shuffled(len(positions), self._seed, f"epoch {epoch} block {block}")
        return np.array_split(positions[order], self._steps[block])


class TextOrder:
    """Protocol 1's view of the rows: sorted by the text of their IDs, and all in memory."""

    def __init__(self, spool: Spool) -> None:
        texts = spool.texts()
        order = sorted(range(len(texts)), key=texts.__getitem__)
        self.texts = [texts[index] for index in order]
        self.numbers = spool.ids.read(0, len(texts))[order]
        self.digest = ids_digest(self.texts)


def ids_digest(sorted_texts: list[bytes]) -> bytes:
    return hashlib.sha256(b"".join(len(text).to_bytes(4, "little") + text for text in sorted_texts)).digest()


class TextOrderSchedule:
    """Protocol 1. There is one block. With `draws_by_text`, `1.0` keeps its draw of release 0.1.0."""

    def __init__(self, plan: Any, rows: TextOrder, *, draws_by_text: bool = False) -> None:
        self._seed, self._numbers, count = plan.order_seed, rows.numbers, len(rows.numbers)
        self._draw_ids = (hash_texts(rows.texts) if draws_by_text else rows.numbers).view("<i8")
        self.train_positions, test = np.split(_shuffled(count, self._seed, "split"), [int(count * 0.8)])
        self.rows, self.training_rows = count, len(self.train_positions)
        self._steps_per_epoch = _batch_count(self.training_rows, plan.batch_size)
        self._test = np.array_split(test, _batch_count(len(test), plan.batch_size))
        self.steps, self.test_batches = plan.epochs * self._steps_per_epoch, len(self._test)
        self._train_batches = functools.lru_cache(1)(self._shuffle)

    def numbers(self, block: int) -> np.ndarray:
        return self._numbers

    def draw_ids(self, block: int) -> np.ndarray:
        return self._draw_ids

    def train(self, step: int) -> tuple[int, np.ndarray]:
        epoch, index = divmod(step, self._steps_per_epoch)
        return 0, self._train_batches(epoch)[index]

    def test(self, index: int) -> tuple[int, np.ndarray]:
        return 0, self._test[index]

    def training_numbers(self) -> Iterator[np.ndarray]:
        yield self._numbers[self.train_positions]

    def _shuffle(self, epoch: int) -> list[np.ndarray]:
        order = _shuffled(self.training_rows, self._seed, f"epoch {epoch}")
        return np.array_split(self.train_positions[order], self._steps_per_epoch)
