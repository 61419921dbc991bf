"""How each recipe turns a sample into a release, and gives the judge that release's features quickly."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard.serving._protocol import Arrays
from tf_labelguard.tabular import Table, raw_columns
from tf_labelguard.tiprdc._attackers import Draw
from tf_labelguard.tiprdc._encodings import Encoding, Plan
from tf_labelguard.tiprdc._judge import draw_among, draw_from
from tf_labelguard.tiprdc._model import TIPRDC, Recipe
from tf_labelguard.tiprdc._transport import MOST_CLASSES, Transport

_SKETCH_STEPS = 750  # For an extractor that is only plotted, or stands for a second version.
_KEPT_RELEASES, _LEAST_KEPT, _MOST_KEPT = 400_000, 5, 100  # Of a transport: in all, and of each row.


@dataclass(frozen=True)
class Sample:
    """Shuffled records, with the class numbers of each private attribute and of the task."""

    encoding: Encoding
    table: Table | None  # If the records are rows of one.
    private: Mapping[str, np.ndarray]
    task: np.ndarray
    train: np.ndarray  # The rows that an extractor may learn from.


@dataclass(frozen=True)
class Candidate:
    """A trained extractor that has not been judged yet."""

    release: keras.Model
    records: Arrays  # As `release` takes them, but for their seeds.
    settings: dict[str, Any]  # For the result and the card.
    draw: Draw
    editable: tuple[keras.Model, Arrays]  # The two again, or else what follows a backbone, and its input.


def learn(sample: Sample, plan: Plan, budget: float, *, sketch: bool) -> Candidate:
    """Transport has no lambda to set or to sketch."""
    if plan.recipe == "transport" and sample.table is not None:
        return _transported(sample, sample.table, plan)
    return _adversarial(sample, plan, budget, min(plan.steps, _SKETCH_STEPS) if sketch else plan.steps)


def _adversarial(sample: Sample, plan: Plan, budget: float, steps: int) -> Candidate:
    """A release is clean features plus Gaussian noise, so the judge keeps those and draws this itself."""
    keras.utils.set_random_seed(plan.seed)
    encoding, train, attributes = sample.encoding, sample.train, np.stack([*sample.private.values()], 1)
    is_paper, classes = plan.recipe == "paper", (attributes.max(0) + 1).tolist()
    recipe = Recipe.paper(pretrain_steps=steps // 10) if is_paper else Recipe.for_tables(decay_steps=steps)
    networks = encoding.networks(classes, recipe=recipe, features=plan.features)
    model = TIPRDC(*networks, classes=classes, budget=budget, recipe=recipe)
    model.compile(steps_per_execution=math.gcd(steps, 50))
    x, u = tf.constant(encoding.x), tf.constant(attributes)
    order = tf.data.Dataset.from_tensor_slices(train).shuffle(len(train)).repeat().batch(plan.batch_size)
    batches = order.map(lambda rows: (tf.gather(x, rows), tf.gather(u, rows)))
    model.fit(batches, steps_per_epoch=steps, verbose=0, shuffle=False)

    parts = np.array_split(encoding.x, len(encoding.x) // 4096 + 1)
    clean = np.concatenate([model.clean_features(part) for part in parts]).reshape(len(encoding.x), -1)

    def draw(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if not recipe.noise:
            return clean[rows]
        return clean[rows] + recipe.noise * rng.standard_normal((len(rows), clean.shape[1]), "f")

    release = model.release(encoding.layer)
    editable = (release, encoding.records) if sample.table else (model.release(), {"x": encoding.x})
    return Candidate(release, encoding.records, asdict(recipe), draw, editable)


def _transported(sample: Sample, table: Table, plan: Plan) -> Candidate:
    """The judge picks among releases that are made beforehand."""
    every_row, train = np.arange(table.rows), sample.train
    columns = {**sample.encoding.records, **raw_columns(table, list(sample.private), every_row)}
    known = {name: values[train] for name, values in columns.items()}
    private = {name: classes[train] for name, classes in sample.private.items()}
    model = Transport.learn(known, private, steps=plan.steps, seed=plan.seed)
    for name in private:  # An owner must send as missing a class that was too rare to be among `train`.
        if (is_text := columns[name].dtype == object) or table.columns[name].distinct <= MOST_CLASSES:
            is_known = np.isin(columns[name], np.unique(known[name]))
            columns[name] = np.where(is_known, columns[name], "" if is_text else np.nan)
    release = draw_from(tf.function(model, autograph=False, reduce_retracing=True), columns)
    count = np.clip(_KEPT_RELEASES // table.rows, _LEAST_KEPT, _MOST_KEPT)
    rng = np.random.default_rng(plan.seed)
    kept = np.stack([release(every_row, rng).astype(np.float16) for _ in range(count)])
    return Candidate(model, columns, {"steps": plan.steps}, draw_among(kept), (model, columns))
