"""Label differential privacy. docs/label-dp.md has the proof that these modules carry out."""

from tf_labelguard.layers._label_dp._layer import LabelDP
from tf_labelguard.layers._label_dp._pipeline import DebiasedCrossentropy, randomize_labels

__all__ = ["DebiasedCrossentropy", "LabelDP", "randomize_labels"]
