import threading

import pytest

from tf_labelguard.evaluate._watch import AttackThread


def test_training_goes_ahead_of_the_attacks_only_while_they_hold_little_memory():
    done, may_start = [], threading.Event()
    with AttackThread() as thread:
        thread.add(lambda: done.append(may_start.wait(60)), held_bytes=2**20)
        assert not done
        may_start.set()
        thread.add(lambda: done.append("large"), held_bytes=2**30)
        assert done == [True, "large"]


def test_a_failed_attack_is_not_taken_for_no_leak():
    with AttackThread() as thread:
        thread.add(lambda: 1 / 0)
        thread.add(dict)
        with pytest.raises(ZeroDivisionError):
            thread.wait()
