"""The processor time of matching two sets that overlap by 90%, without a network: `intersection.py [IDS]`."""

import resource
import sys
import time

import numpy as np

from tf_labelguard.parties._intersection import Intersection

count = int(sys.argv[1]) if sys.argv[1:] else 1_000_000


def side(first_id: int) -> Intersection:
    return Intersection(count, lambda positions: [b"%d" % (first_id + p) for p in positions.tolist()], count)


start, sent = time.process_time(), 0
sides = side(0), side(count // 10)
for one, other in (sides, sides[::-1]):
    for chunk in range(one.chunks):
        offer = one.offer(chunk)
        answer = other.answer(chunk, offer)
        one.accept(chunk, answer)
        sent += len(offer) + len(answer)
assert np.array_equal(sides[0].common(), np.arange(count // 10, count))
assert np.array_equal(sides[1].common(), np.arange(count - count // 10))
seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(f"{count:,} IDs: {seconds:.0f} s for both sides, {sent / 1e6:.0f} MB sent, peak {peak / 1e9:.2f} GB")
