"""What earlier runs in the same `out` add to a privacy statement, where the key's account cannot know it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties._record import has_answers
from tf_labelguard.parties._runs import RUN
from tf_labelguard.parties._store import Store
from tf_labelguard.privacy._account import Cost
from tf_labelguard.privacy._statement import PrivacyStatement

_MATCH_ASSUMPTIONS = {
    "intersect": "That an ID is among our rows, which the partner learns, tells nothing of its label.",
    "partner": "The partner does not learn from our timing how large the conversion log is.",
}


class EarlierRun(NamedTuple):
    """`has_proof` is None if the run's state cannot tell. `epsilon_apart` was spent with another key."""

    has_proof: bool | None
    epsilon_apart: float = 0.0


def earlier_runs(stores: Sequence[Store]) -> list[EarlierRun]:
    """Those that may have sent a gradient."""
    found = []
    for store in filter(has_answers, stores):
        try:
            settings = store.document(RUN)
        except InputError:
            found.append(EarlierRun(None))
        else:
            found.append(EarlierRun(settings["has_proof"], settings["epsilon_apart"]))
    return found


def repeats_warning(earlier: Sequence[EarlierRun], has_proof: bool) -> str | None:
    if earlier and not has_proof:
        return (
            f"Earlier runs in this folder sent gradients too ({len(earlier)} of them). Under this guard "
            "repeats add up: a row that they also held gets fresh noise, which the partner can average "
            "away. Train on new rows only, or use label DP, where a repeat costs nothing."
        )
    if any(run.has_proof is False for run in earlier):
        return "An earlier run in this folder had no proof, so no bound holds for the rows that it also held."
    return None


def amended(statement: PrivacyStatement, earlier: Sequence[EarlierRun], match: str) -> PrivacyStatement:
    more = [_MATCH_ASSUMPTIONS.get(match), repeats_warning(earlier, statement.epsilon is not None)]
    if statement.epsilon is not None and (apart := sum(run.epsilon_apart for run in earlier)):
        statement = statement.with_cost(Cost(statement.epsilon + apart, statement.sum_kl or 0.0))
        more.append(
            f"The total includes {apart:g} that earlier runs in this folder spent with keys of their own."
        )
    if any(run.has_proof is None for run in earlier):
        more.append("An earlier run in this folder, whose state cannot tell, revealed nothing more.")
    return dataclasses.replace(statement, assumptions=(*statement.assumptions, *filter(None, more)))
