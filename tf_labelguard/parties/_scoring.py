"""Scores requests through the two served halves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tf_labelguard import serving


def score(
    partner: serving.Client | Sequence[serving.Client], head: serving.Client, columns: Mapping[str, Any]
) -> np.ndarray:
    """The probability for each row, from the newest run that every half still serves.

    Args:
        partner, head: Clients of the exports, with a list for several partners. The head's scores come
            from true labels, so a caller who is a partner must use the shareable head.
        columns: Arrays by name. Each half is sent only the columns that it takes.

    Example:
        # `connect` and `serve` export the halves. These two stand in for them.
        x, cut = keras.Input([4], name="x"), keras.Input([8], name="partner_embedding")
        partner = keras.Model(x, {"partner_embedding": keras.layers.Dense(8)(x)})
        head = keras.Model(cut, {"probability": keras.layers.Dense(1, "sigmoid")(cut)})
        lg.serving.export(partner, "partner", np.ones((1, 4)), run="monday")
        lg.serving.export(head, "head", np.ones((1, 8)), run="monday")

        with (
            lg.serving.Server("partner", port=0, rest_port=0) as theirs,
            lg.serving.Server("head", port=0, rest_port=0) as ours,
            lg.serving.Client(f"127.0.0.1:{theirs.port}", "partner") as partner_client,
            lg.serving.Client(f"127.0.0.1:{ours.port}", "head") as head_client,
        ):
            print(lg.parties.score(partner_client, head_client, {"x": np.ones((3, 4))}))
    """
    return serving.predict_halves(partner, head, columns)["probability"].reshape(-1)
