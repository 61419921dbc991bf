"""The comparison's training loop, for audits and benchmarks. It loads TensorFlow, and is not public."""

from tf_labelguard.evaluate._trainer import EXAMPLE_ID, Trainer
from tf_labelguard.evaluate._training import seeded_guard, train
from tf_labelguard.evaluate._watch import Watch

__all__ = ["EXAMPLE_ID", "Trainer", "Watch", "seeded_guard", "train"]
