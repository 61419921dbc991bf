"""What a partner recovers of the label holder's own columns from label DP's gradients, on Adult.

The partner knows a column for half of the rows, and learns to predict it for the others from its own
features and what it received. The yardstick is the same learner given the reports in place of gradients.
"""

import keras
import numpy as np
from markdown_table import print_header, print_row
from public_data import adult
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import tf_labelguard as lg
from tf_labelguard import tabular

OURS = ["marital-status", "education-num", "capital-gain", "age", "hours-per-week"]
THEIRS = ["workclass", "race", "native-country", "fnlwgt"]
EPOCHS, BATCH = 4, 512

table = adult()
labels = tabular.binary_labels(table, "income", ">50K").values.astype("float32")[:, None]
rows = np.arange(table.rows)


def dense_features(names: list[str]) -> np.ndarray:
    encoder = tabular.Encoder.fit(table, names, rows)
    encoded = encoder.transform(table)
    one_hot = np.eye(encoder.vocabulary_size, dtype="float32")[encoded.ids].sum(1)
    return np.hstack([one_hot, encoded.numeric])


def as_two_classes(name: str) -> np.ndarray:
    column = table.columns[name]
    if column.kind == "categorical":
        return column.values == np.bincount(column.values).argmax()
    return column.values > np.median(column.values)


theirs, ours = dense_features(THEIRS), dense_features(OURS)


def received(shadow_inputs: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The last epoch's gradients, and the reports that they come from."""
    keras.utils.set_random_seed(0)
    x, own = keras.Input(theirs.shape[1:], name="theirs"), keras.Input(ours.shape[1:], name="ours")
    hidden = keras.layers.Concatenate()([keras.layers.Dense(16, "relu", name="cut")(x), own])
    model = keras.Model([x, own], keras.layers.Dense(1)(keras.layers.Dense(32, "relu")(hidden)))
    model = lg.protect(model, cut="cut", shadow_inputs=shadow_inputs, seed=0)
    active, passive = lg.ActiveParty(model), lg.PassiveParty(model)
    for _ in range(EPOCHS):
        gradients = []
        for batch in np.array_split(rows, table.rows // BATCH):
            embedding = passive.embed(theirs[batch])
            gradients.append(active.train_step(embedding, labels[batch], features=ours[batch], ids=batch))
            passive.apply(gradients[-1])
    line = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones")])
    same_draws = lg.ActiveParty(line, guard="label-dp:1", seed=0)
    return np.concatenate(gradients), same_draws.train_step(0 * labels, labels, ids=rows) < 0


def recovered(evidence: np.ndarray, secret: np.ndarray) -> float:
    known, features = rows % 2 == 0, np.hstack([theirs, evidence])
    learner = HistGradientBoostingClassifier(max_iter=60, random_state=0).fit(features[known], secret[known])
    return float(roc_auc_score(secret[~known], learner.predict_proba(features[~known])[:, 1]))


(hidden_from_shadow, reports), (shown_to_shadow, _) = received([]), received(["ours"])
print_header("Our column", "From the reports alone", "From the gradients", "With `shadow_inputs`")
for name in OURS:
    aucs = (
        recovered(evidence, as_two_classes(name))
        for evidence in (reports, hidden_from_shadow, shown_to_shadow)
    )
    print_row(f"`{name}`", *(f"{auc:.3f}" for auc in aucs))
