"""How each recipe turns a sample into a release, and gives the judge that release's features quickly."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.tabular import Table, raw_columns
from tf_labelguard.tiprdc._attackers import Draw
from tf_labelguard.tiprdc._encodings import Encoding, Training
from tf_labelguard.tiprdc._judge import draw_from
from tf_labelguard.tiprdc._model import TIPRDC, Recipe
from tf_labelguard.tiprdc._seeds import new_seeds
from tf_labelguard.tiprdc._transport import MOST_CLASSES, Transport

_SKETCH_STEPS = 750  # For an extractor that is only plotted, or stands for a second version.
_KEPT_RELEASES, _LEAST_KEPT, _MOST_KEPT = 400_000, 5, 100  # Of a transport: in all, and of each row.


@dataclass(frozen=True)
class Candidate:
    """A trained extractor that has not been judged yet."""

    release: keras.Model
    examples: dict[str, np.ndarray]
    settings: dict[str, Any]  # For the result and the card.
    draw: Draw


def _with_seeds(examples: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {**examples, "noise_seed": new_seeds(len(next(iter(examples.values()))))}


def adversarial(
    encoding: Encoding,
    private: Mapping[str, np.ndarray],
    train: np.ndarray,
    budget: float,
    seed: int,
    sketch: bool,
    *,
    training: Training,
    paper: bool,
) -> Candidate:
    """A release is clean features plus Gaussian noise, so the judge keeps those and draws this itself."""
    keras.utils.set_random_seed(seed)
    steps = min(training.steps, _SKETCH_STEPS) if sketch else training.steps
    attributes = np.stack(list(private.values()), 1)
    recipe = Recipe.paper(pretrain_steps=steps // 10) if paper else Recipe.for_tables(decay_steps=steps)
    classes = (attributes.max(0) + 1).tolist()
    networks = encoding.networks(classes, recipe=recipe, features=training.features)
    model = TIPRDC(*networks, classes=classes, budget=budget, recipe=recipe)
    model.compile(steps_per_execution=math.gcd(steps, 50))
    x, u = tf.constant(encoding.x), tf.constant(attributes)
    order = tf.data.Dataset.from_tensor_slices(train).shuffle(len(train)).repeat().batch(training.batch_size)
    batches = order.map(lambda rows: (tf.gather(x, rows), tf.gather(u, rows)))
    model.fit(batches, steps_per_epoch=steps, verbose=0, shuffle=False)

    parts = np.array_split(encoding.x, len(encoding.x) // 4096 + 1)
    clean = np.concatenate([model.clean_features(part) for part in parts]).reshape(len(encoding.x), -1)

    def draw(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not recipe.noise:
            return np.asarray(clean[rows])
        return np.asarray(clean[rows] + recipe.noise * rng.standard_normal((len(rows), clean.shape[1]), "f"))

    examples = _with_seeds(encoding.examples) if recipe.noise else encoding.examples
    return Candidate(model.release(encoding.layer), examples, asdict(recipe), draw)


def transported(
    table: Table,
    private: Mapping[str, np.ndarray],
    train: np.ndarray,
    budget: float,
    seed: int,
    sketch: bool,
    *,
    steps: int,
) -> Candidate:
    """It has no lambda to set or to sketch. The judge picks among releases that are made beforehand."""
    columns = raw_columns(table, list(table.columns), np.arange(table.rows))
    known = {name: values[train] for name, values in columns.items()}
    model = Transport.learn(known, {name: u[train] for name, u in private.items()}, steps=steps, seed=seed)
    for name in private:  # An owner must send as missing a class that was too rare to be among `train`.
        if (is_text := columns[name].dtype == object) or table.columns[name].distinct <= MOST_CLASSES:
            columns[name] = np.where(
                np.isin(columns[name], np.unique(known[name])), columns[name], "" if is_text else np.nan
            )
    release = draw_from(tf.function(model, autograph=False, reduce_retracing=True), columns)
    count, rng = (
        int(np.clip(_KEPT_RELEASES // table.rows, _LEAST_KEPT, _MOST_KEPT)),
        np.random.default_rng(seed),
    )
    kept = np.stack([release(np.arange(table.rows), rng).astype(np.float16) for _ in range(count)])

    def draw(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A row that is asked for several times running gets different releases."""
        return np.asarray(kept[(rng.integers(count) + np.arange(len(rows))) % count, rows], np.float32)

    examples = _with_seeds({name: values[:256] for name, values in known.items()})
    return Candidate(model, examples, {"steps": steps}, draw)
