"""Scores requests through the two served halves."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tf_labelguard import serving


def score(partner: serving.Client, head: serving.Client, columns: Mapping[str, Any]) -> np.ndarray:
    """The probability for each row. Raises `ServingError` unless both halves are from one run.

    Args:
        partner, head: Clients of the two exports. The head's scores come from true labels, so a caller who
            is the partner must use the shareable head.
        columns: Arrays by name. Each half is sent only the columns that it takes.

    Example:
        lg.parties.score(Client("platform:8500", "partner"), Client("localhost:8500", "head"), request)
    """
    return serving.predict_halves(partner, head, columns)["probability"].reshape(-1)
