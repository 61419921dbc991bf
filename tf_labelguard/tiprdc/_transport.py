"""The extractor that reads the private attributes, and moves all records to one law.

The method is that of "An algorithm for removing sensitive information" (Johndrow and Lum 2019).
"""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from sklearn.metrics import mutual_info_score

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._saving import read_format, register, require_tensorflow, with_format
from tf_labelguard.serving._protocol import SEED_INPUT
from tf_labelguard.tabular import Column
from tf_labelguard.tiprdc._codes import Coder, Coding, as_table
from tf_labelguard.tiprdc._column_laws import ColumnLaws
from tf_labelguard.tiprdc._noise import noise_keys, normals, seeds_in

MOST_CLASSES = 50
# Mutual information, in nats. A number that tells more is shifted in order. Any other column keeps as many
# values as it can, which leaves the fewest rows to the errors of the fitted laws.
_TELLING = 0.02
_LEAST_CLASS_ROWS = 20  # Fewer rows give no law to move a record from.
_Stored = dict[str, Any]  # A column or a private attribute, as a `.keras` file describes it.


@register
class Transport(keras.Model):
    """Maps a dict of raw columns, private ones included, and `noise_seed` to `{"features": ...}`.

    `Transport.learn` makes it. It is its own release, so give it to `serving.export` as it is. Column by
    column, a value is moved from its law given the record's attributes to its law in their commonest classes.
    The features are the moved columns: a number's bin from -1 to 1, and a category one-hot.

    Example:
        rng = np.random.default_rng(0)
        sex = rng.choice(["f", "m"], 200)
        columns = {"sex": sex, "height": rng.normal(170, 7, 200) + 12 * (sex == "m")}
        model = lg.tiprdc.Transport.learn(columns, private="sex")
        features = model({**columns, "noise_seed": lg.tiprdc.new_seeds(200)})["features"]
    """

    def __init__(self, columns: Sequence[_Stored], attributes: Sequence[_Stored], **kwargs: Any) -> None:
        require_tensorflow()
        super().__init__(dtype="float32", autocast=False, **kwargs)
        self._description = json.dumps({"columns": columns, "attributes": attributes})
        self._columns = tuple(Coding(**column["coding"]) for column in columns)
        self._attributes = tuple(Coding(**attribute["coding"]) for attribute in attributes)
        self._coder = Coder(self._columns, self._attributes)
        self._feature_tables = tuple(map(_feature_table, columns))
        self._keeps_order = tuple(column["keeps_order"] for column in columns)
        self._class_tables = tuple(map(_class_table, attributes))
        commonest = [table[table[:, 0] == 1][:1] for table in self._class_tables]
        self._target_classes = np.hstack(commonest)
        self.laws = ColumnLaws(self._columns, self._target_classes.shape[1])
        self.built = self.weights_may_change = True
        self.supports_jit = False  # XLA has no text, and would drop the check of the private values.

    @classmethod
    def learn(
        cls,
        columns: Mapping[str, Any],
        private: str | Sequence[str] | Mapping[str, Any],
        *,
        steps: int = 3000,
        seed: int = 0,
    ) -> "Transport":
        """Fits the laws. No task label is used, so leave that column out.

        Args:
            columns: Each column's values by name, as text or numbers. "", None and NaN are missing.
            private: The columns to hide, of up to 50 values each. To hide a coarser attribute, map the name
                to each row's class, as in `{"age": ages >= 45}`.
            steps: The most training steps, of 256 rows. Training also ends after 20 epochs.
        """
        _checks.count("steps", steps)
        table = as_table(dict(columns)).columns
        names = [private] if isinstance(private, str) else private
        given = private if isinstance(private, Mapping) else dict.fromkeys(names)
        if not given or not set(given) < set(table) or SEED_INPUT in table:
            raise InputError(
                f"private must name some of the columns, and leave at least one. None may be {SEED_INPUT}."
            )
        found = [_attribute(name, table[name], classes) for name, classes in given.items()]
        attributes, members = zip(*found, strict=True)
        usable = np.all([member.any(1) for member in members], 0)
        if usable.sum() < 2 * _LEAST_CLASS_ROWS:
            raise InputError("Too few rows have a value for every private column. Use more rows.")
        codings = [Coding.of_feature(name, column) for name, column in table.items() if name not in given]
        codes = {coding.name: coding.encode(table[coding.name])[usable] for coding in codings}
        # The least telling columns go first: they are hardly moved, and so keep most of what they hold.
        tells = {
            name: sum(mutual_info_score(member[usable].argmax(1), x) for member in members)
            for name, x in codes.items()
        }
        codings.sort(key=lambda coding: tells[coding.name])
        described = [
            {
                "coding": asdict(coding),
                "can_be_missing": bool((codes[coding.name] == 0).any()),
                "keeps_order": coding.levels is None and bool(tells[coding.name] > _TELLING),
            }
            for coding in codings
        ]
        model = cls(described, attributes)
        in_order = np.stack([codes[coding.name] for coding in codings], 1)
        model.laws.learn(in_order, np.hstack(members)[usable], steps, seed)
        return model

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Mapping[str, Any]) -> dict[str, tf.Tensor]:
        seeds, codes = seeds_in(inputs), self._coder(inputs)
        members = [
            tf.gather(table, codes[coding.name])
            for coding, table in zip(self._attributes, self._class_tables, strict=True)
        ]
        own_classes = tf.concat(members, 1)
        # Without all its attributes a record cannot be moved, so it gets a draw from the target law.
        has_classes = tf.equal(tf.reduce_sum(own_classes, 1), len(members))
        own_codes = tf.stack([codes[coding.name] for coding in self._columns], 1)
        content = tf.concat([own_codes, tf.cast(own_classes, tf.int64)], 1)
        noise = normals(seeds, noise_keys(seeds, [content], self, 0.0), 2 * len(self._columns))
        uniforms = 0.5 * tf.math.erfc(tf.cast(noise, tf.float64) * -math.sqrt(0.5))

        embeddings, readouts = self.laws.tables(tf.float64)
        own_context = moved_context = tf.zeros([tf.shape(seeds)[0], embeddings.shape[2]], tf.float64)
        features = []
        for index, coding in enumerate(self._columns):
            own = codes[coding.name]
            source = self.laws.law(index, own_context, own_classes, readouts)
            target = self.laws.law(index, moved_context, tf.constant(self._target_classes), readouts)
            draws = uniforms[:, 2 * index : 2 * index + 2]
            moved = _move(own, source, target, draws, has_classes, keeps_order=self._keeps_order[index])
            own_context += tf.gather(embeddings[index], own)
            moved_context += tf.gather(embeddings[index], moved)
            features.append(tf.gather(self._feature_tables[index], moved))
        # Under XLA, this passes on the NaN of an unset seed.
        return {"features": tf.where(tf.math.is_nan(noise[:, :1]), math.nan, tf.concat(features, 1))}

    def get_config(self) -> dict[str, Any]:
        return with_format({"name": self.name, **json.loads(self._description)})

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Transport":
        return cls(**read_format(config))


def _move(
    own: tf.Tensor,
    source: tf.Tensor,
    target: tf.Tensor,
    uniforms: tf.Tensor,
    movable: tf.Tensor,
    *,
    keeps_order: bool,
) -> tf.Tensor:
    """A code whose law is `target`, if that of `own` is `source`.

    A code stays as often as the laws allow, and otherwise goes by its randomised quantile. With `keeps_order`
    only a missing value stays. A row that is not `movable` gets a draw from `target`.
    """
    size = source.shape[1]
    is_own = tf.one_hot(own, size, dtype=tf.float64)

    def at_own(values: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(values * is_own, 1)

    movable &= at_own(source) > 0
    may_stay = np.eye(size)[0] if keeps_order else np.ones(size)
    shared = tf.minimum(source, target) * may_stay * tf.cast(movable, tf.float64)[:, None]
    stays = movable & (uniforms[:, 0] * at_own(source) <= at_own(shared)) & (at_own(shared) > 0)
    leaving, arriving = tf.cumsum(source - shared, 1), tf.cumsum(target - shared, 1)
    quantile = at_own(leaving) - uniforms[:, 1] * at_own(source - shared)
    quantile = tf.where(movable, quantile, uniforms[:, 1])
    arrival = tf.reduce_sum(tf.cast(arriving[:, :-1] < quantile[:, None], tf.int64), 1)
    return tf.where(stays, own, arrival)


def _feature_table(column: _Stored) -> np.ndarray:
    """Each code's features."""
    coding = Coding(**column["coding"])
    one_hot = np.eye(coding.size, dtype=np.float32)
    present = coding.positions()[:, None].astype(np.float32) if coding.levels is None else one_hot[:, 1:]
    return np.hstack([present, one_hot[:, :1]]) if column["can_be_missing"] else present


def _class_table(attribute: _Stored) -> np.ndarray:
    """Each code's class, one-hot. A code of class -1 gets zeros."""
    classes = np.array(attribute["classes"])
    return np.asarray(classes[:, None] == np.arange(classes.max() + 1), np.float64)


def _attribute(name: str, column: Column, given: ArrayLike | None) -> tuple[_Stored, np.ndarray]:
    """Its description, and each row's class, one-hot. The commonest is first. Rare values have none."""
    labels = column.values if given is None else np.ravel(given)
    if len(labels) != len(column.values):
        raise InputError(f"The classes of {name!r} must have one entry for each row.")
    present = ~column.missing
    _, numbers = np.unique(labels, return_inverse=True)
    counts = np.bincount(numbers[present], minlength=numbers.max(initial=0) + 1)
    common = counts >= _LEAST_CLASS_ROWS
    if np.count_nonzero(counts) > MOST_CLASSES or common.sum() < 2:
        raise InputError(
            f"The private column {name!r} needs at most {MOST_CLASSES} classes, of which two have "
            f"{_LEAST_CLASS_ROWS} rows or more. Group its values, or use more rows."
        )
    coding = Coding.of_attribute(name, column, numbers)
    ranks = np.argsort(np.argsort(-counts, kind="stable"))
    codes, row_classes = coding.encode(column)[present], np.where(common, ranks, -1)[numbers[present]]
    classes = np.full(coding.size, -1)
    classes[codes] = row_classes
    if not np.array_equal(classes[codes], row_classes):
        raise InputError(f"The classes of {name!r} must follow from its values, but equal values have two.")
    attribute = {"coding": asdict(coding), "classes": classes.tolist()}
    return attribute, _class_table(attribute)[coding.encode(column)]
