"""What a value of the ledger holds. None of it is a true label.

From the top: the number of its charge, whether its owner pays for that charge, whether it is a new example,
and a payload. The payload is a sample of the example's features, and below that its report.
"""

from collections import Counter

import numpy as np

PAYLOAD_BITS, SAMPLE_BITS = 44, 24
REPORT_BITS = PAYLOAD_BITS - SAMPLE_BITS
PAYS, IS_EXAMPLE = np.uint64(1 << 45), np.uint64(1 << 44)
MOST_CHARGES = 2**18 - 1
_CHARGE_SHIFT = np.uint64(46)


def values_for(charge: int, flags: np.ndarray | np.uint64, payloads: np.ndarray) -> np.ndarray:
    return np.uint64(charge + 1) << _CHARGE_SHIFT | flags | payloads.astype(np.uint64)


def charges_of(values: np.ndarray) -> np.ndarray:
    return (values >> _CHARGE_SHIFT).astype(np.intp) - 1


def payloads_of(values: np.ndarray) -> np.ndarray:
    return (values & np.uint64(2**PAYLOAD_BITS - 1)).astype(np.int64)


def count_examples(values: np.ndarray) -> Counter[int]:
    counts = np.bincount(charges_of(values[values & IS_EXAMPLE != 0]))
    return Counter(dict(enumerate(counts.tolist())))
