"""Goes once the parties call `Encoder.fit_batches`."""

from typing import Any

from tf_labelguard.tabular import Encoder, Table


def fit_encoder(batches: Any, names: Any) -> Encoder:
    return Encoder.fit_batches(map(Table.from_arrow, batches), names)
