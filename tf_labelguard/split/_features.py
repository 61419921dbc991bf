"""Hands each half its own part of a batch's features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tf_labelguard.split._graph import listed

_WHOLE = "features"


def as_keras_takes(x: Any) -> Any:
    """Keras refuses NumPy's and pandas's text, which IDs often are, and reads a data frame as one matrix."""
    if hasattr(x, "columns") and hasattr(x, "to_numpy"):
        x = dict(x.items())
    if not isinstance(x, Mapping):
        return x

    def converted(column: Any) -> Any:
        column = column.to_numpy() if hasattr(column, "to_numpy") else column
        return (
            column.astype(object) if isinstance(column, np.ndarray) and column.dtype.kind in "US" else column
        )

    return {name: converted(column) for name, column in x.items()}


@dataclass
class FeatureOwners:
    """Says which feature is whose.

    Attributes:
        row_names: The features that name a row, such as {"ids": "example_id"}. Only training reads them.
        partner: The partner's features. None gives it all that are not `own`.
        partner_structure: The structure of a Functional partner's inputs.
        order: The features of a batch that comes as a list.
    """

    row_names: Mapping[str, str | Sequence[str]]
    partner: Sequence[str] | None
    partner_structure: Any
    own: Sequence[str]
    order: Sequence[str] | None

    def by_name(self, x: Any) -> dict[str, Any]:
        order = self.order or (None if self.partner is None else [*self.partner, *self.own])
        if isinstance(x, Mapping):
            return self._renamed(dict(x), order)
        if order is None:
            if self.own:
                raise ValueError("With own_inputs=, give the features as a dict.")
            return {_WHOLE: x}
        flat = keras.tree.flatten(x)
        if len(flat) != len(order):
            raise ValueError(
                f"The model takes {listed(order)}, but got {len(flat)} arrays. Give a dict by name."
            )
        return dict(zip(order, flat, strict=True))

    def _renamed(self, x: dict[str, Any], order: Sequence[str] | None) -> dict[str, Any]:
        """One input that has no entry takes the one entry that is left, so it need not be named."""
        needed = [*(self.partner or ()), *self.own]
        if not (missing := [name for name in needed if name not in x]):
            return x
        spare = [
            name for name in x if name not in (*(order or needed), *keras.tree.flatten(dict(self.row_names)))
        ]
        if len(needed) == len(spare) == 1:
            return {**x, missing[0]: x[spare[0]]}
        if order and len(flat := keras.tree.flatten([x[name] for name in sorted(spare)])) == len(order) > len(
            spare
        ):
            return {**x, **dict(zip(order, flat, strict=True))}  # Dicts inside the dict.
        raise ValueError(f"The features have no {listed(missing)}. They are {listed(x)}.")

    def for_model(self, x: Any) -> dict[str, Any]:
        """The features that either half reads."""
        features = self.by_name(x)
        return {name: features[name] for name in (*self.partner_names(features), *self.own)}

    def partner_names(self, features: Mapping[str, Any]) -> list[str]:
        if self.partner is not None:
            return list(self.partner)
        others = [*self.own, self.row_names.get("ids"), self.row_names.get("looks")]
        return [name for name in features if name not in others]

    def for_partner(self, features: Mapping[str, Any]) -> Any:
        theirs = {name: features[name] for name in self.partner_names(features)}
        if self.partner_structure is not None:
            return keras.tree.pack_sequence_as(self.partner_structure, list(theirs.values()))
        return theirs[_WHOLE] if list(theirs) == [_WHOLE] else theirs

    def for_head(self, features: Mapping[str, Any]) -> dict[str, Any]:
        return {name: features[name] for name in self.own}

    def for_guard(self, x: Any) -> dict[str, Any]:
        features = self.by_name(x)
        for role, names in self.row_names.items():
            if missing := [name for name in keras.tree.flatten(names) if name not in features]:
                raise ValueError(
                    f"{role}= names {listed(missing)}, but the features are {listed(features)}. For "
                    "training, and for a private validation loss, give a dict that has it."
                )
        return keras.tree.map_structure(features.__getitem__, dict(self.row_names))
