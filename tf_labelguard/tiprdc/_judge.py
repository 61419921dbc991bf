"""Fresh models, trained on released features, as the judge of what those tell."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler

from tf_labelguard._base._fitting import quietly
from tf_labelguard.serving._seeds import SEED_INPUT
from tf_labelguard.tiprdc._attackers import attack, attack_from_new_rows, stronger
from tf_labelguard.tiprdc._receiver import Extractor, Receiver
from tf_labelguard.tiprdc._transport import Transport

_MOST_ROWS = 100_000
_ROWS_TO_STOP_EARLY = 2000


def judge_release(
    release: Extractor, public: Any, public_labels: Any, test: Any, test_labels: Any, *, seed: int = 0
) -> dict[str, Any]:
    """What a receiver who has `release` and the `public` rows reads of the `test` rows' attribute.

    It draws fresh noise for as long as it improves. The result has `attacker_auc`, its `standard_error`,
    `tpr_at_1pct_fpr`, and each learner's AUC under `attackers`.

    A transport shows no leak on the rows that it learnt from. So a `Transport` is also attacked from folds of
    the test rows, and for the export of one, `public` must be rows that it never saw.

    Args:
        release: `TIPRDC.release()`, a `Transport`, or the `predict` of an export or a client.
        public, test: The release's inputs by name, or the array `x`. The judge adds its own seeds, unless
            `release.noise` is 0.
        public_labels, test_labels: Each row's class.
    """
    known, unknown = (dict(rows) if isinstance(rows, Mapping) else {"x": rows} for rows in (public, test))
    inputs = {name: np.concatenate([known[name], unknown[name]]) for name in known if name != SEED_INPUT}
    labels, count = np.append(public_labels, test_labels), np.size(public_labels)
    if any(len(known[name]) != count or len(x) != len(labels) for name, x in inputs.items()):
        raise ValueError("Give one label for each row. Judge several attributes one at a time.")
    receiver = Receiver(release, inputs, takes_seeds=bool(getattr(release, "noise", True)), seed=seed)
    public_rows, test_rows = np.split(np.arange(len(labels)), [count])
    found = attack(receiver.once, labels, public_rows, test_rows, seed=seed)
    if isinstance(release, Transport):
        found = stronger(
            found, attack_from_new_rows(receiver.once, labels, public_rows[:0], test_rows, seed=seed)
        )
    return {**found.best().to_dict(), "attackers": found.aucs()}


def judge(train: Any, train_labels: Any, test: Any, test_labels: Any, *, seed: int = 0) -> dict[str, float]:
    """The held-out AUC of a "linear", a "neural" and a boosted-"trees" model. The highest is the answer.

    It sees one release of each row, which suits a task. For a private attribute, use `judge_release`.
    With several classes it is the mean AUC of each against the rest. An AUC under 0.5 is folded.
    """
    known, unknown = (np.asarray(x, np.float32).reshape(len(x), -1)[:_MOST_ROWS] for x in (train, test))
    y, truth = (np.ravel(labels)[:_MOST_ROWS] for labels in (train_labels, test_labels))
    if len(classes := np.intersect1d(y, truth)) < 2:
        raise ValueError("The judge needs at least two classes in both the training and the test rows.")
    scaler = StandardScaler().fit(known)
    known, unknown = scaler.transform(known), scaler.transform(unknown)
    early = len(y) >= _ROWS_TO_STOP_EARLY and np.unique(y, return_counts=True)[1].min() > 1
    options = {"random_state": seed, "early_stopping": bool(early)}
    # The network's own early stop watches accuracy, which stands still on a weak signal.
    epochs = int(np.clip(600_000 // len(y), 8, 100))
    models = {
        "linear": LogisticRegression(max_iter=300),
        "neural": MLPClassifier(
            (64, 64), alpha=1e-2, batch_size=min(256, len(y)), max_iter=epochs, random_state=seed
        ),
        "trees": HistGradientBoostingClassifier(max_iter=200 if early else 30, **options),
    }
    aucs = {}
    with quietly():
        for name, model in models.items():
            scores = model.fit(known, y).predict_proba(unknown)[:, np.searchsorted(model.classes_, classes)]
            auc = float(np.mean([roc_auc_score(truth == c, scores[:, i]) for i, c in enumerate(classes)]))
            aucs[name] = max(auc, 1 - auc)
    return aucs
