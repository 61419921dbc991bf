"""A generated click log, for trying the guards without data."""

import numpy as np

from tf_labelguard._base import _checks
from tf_labelguard.tabular._table import Column, Table

_CLICK_RATE = 0.1
_RANK = 2  # Of the interaction between users and ads.


def click_log(rows: int, seed: int | None) -> Table:
    """Impressions with the label "click". Most of the signal is in the user, the ad and the site."""
    _checks.count("rows", rows)
    random = np.random.default_rng(seed)
    columns: dict[str, Column] = {}
    logits = np.zeros(rows)

    def categories(name: str, levels: list[str], strength: float) -> np.ndarray:
        """Adds a column with Zipf frequencies and a latent effect for each level."""
        weights = 1 / (np.arange(len(levels)) + 1 + len(levels) / 100)
        present, codes = np.unique(
            random.choice(len(levels), rows, p=weights / weights.sum()), return_inverse=True
        )
        columns[name] = Column.from_codes(codes, (levels[index] for index in present))
        effects = random.standard_normal(len(present))[codes]
        logits[:] += strength * _standardise(effects)
        return codes

    def ids(name: str, rows_each: int, strength: float) -> np.ndarray:
        count = max(8, rows // rows_each)
        return categories(f"{name}_id", [f"{name}{index}" for index in range(count)], strength)

    users, ads = ids("user", 80, 1.0), ids("ad", 200, 1.0)
    ids("site", 800, 0.7)
    tastes, traits = (random.standard_normal((codes.max() + 1, _RANK))[codes] for codes in (users, ads))
    logits += 0.6 * _standardise((tastes * traits).sum(axis=1))
    categories("device", ["phone", "desktop", "tablet", "tv"], 0.15)
    categories("slot", ["feed", "top", "side", "footer", "overlay"], 0.2)
    hour = random.integers(24, size=rows)
    bid = random.lognormal(0.0, 0.8, rows)
    views = random.geometric(0.3, rows) - 1
    logits += 0.15 * np.sin(hour * np.pi / 12) + 0.25 * np.log(bid) - 0.2 * np.log1p(views)
    clicks = random.random(rows) < _probabilities(logits)
    for name, values in {"hour": hour, "bid": bid, "earlier_views": views, "click": clicks}.items():
        columns[name] = Column.from_numbers(values.astype(np.float32))
    return Table(rows, columns)


def _standardise(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or 1.0)


def _probabilities(logits: np.ndarray) -> np.ndarray:
    """Shifts the logits until their mean probability is the click rate."""
    odds = np.exp(logits)
    for _ in range(15):
        odds *= _CLICK_RATE / np.mean(odds / (1 + odds))
    return odds / (1 + odds)
