"""The attackers' small models."""

from typing import Any

import numpy as np
from sklearn.ensemble import ExtraTreesClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tf_labelguard._base._fitting import quietly


def attack_model(features: np.ndarray, truth: np.ndarray, seed: int) -> Any:
    """A linear model and a forest. The function returned scores above 0 for a guess of True."""
    options = {"class_weight": "balanced", "random_state": seed}
    linear = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, **options))
    forest = ExtraTreesClassifier(100, min_samples_leaf=max(2, len(truth) // 200), **options)
    with quietly():
        model = VotingClassifier([("linear", linear), ("forest", forest)], voting="soft").fit(features, truth)
    return lambda cases: model.predict_proba(cases)[:, 1] - 0.5
