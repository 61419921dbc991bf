"""Between a `Table` and Arrow columns."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tf_labelguard.tabular._table import Column, Table


def is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind)


def arrow_column(table: Table, name: str, rows: np.ndarray | None) -> pa.Array:
    """Null where a value is missing."""
    if name in table.lists:
        return table.lists[name] if rows is None else table.lists[name].take(rows)
    column = table.columns[name] if rows is None else table.columns[name].take(rows)
    values = pa.array(column.values, mask=column.missing)
    return pa.array(column.levels, pa.large_string()).take(values) if column.kind == "categorical" else values


def column_of(values: pa.Array | pa.ChunkedArray) -> Column:
    """Text is categorical, with sorted levels, and the rest is numeric."""
    if not is_text(values.type):
        return Column.from_numbers(np.asarray(values.cast(pa.float64(), safe=False)))
    encoded = values.cast(pa.large_string()).dictionary_encode()
    if isinstance(encoded, pa.ChunkedArray):
        encoded = encoded.combine_chunks()
    order = pc.sort_indices(encoded.dictionary).to_numpy()
    ranks = np.full(len(order) + 1, -1, np.int32)  # The last is that of a missing value.
    ranks[order] = np.arange(len(order))
    levels = np.asarray(encoded.dictionary)[order].tolist()
    return Column.from_codes(ranks[encoded.indices.fill_null(-1).to_numpy()], levels)


def table_of(batch: pa.RecordBatch | pa.Table) -> Table:
    """The rows of a batch that `TableSource.batches` gave, for an `Encoder`."""
    arrays = dict(zip(batch.schema.names, batch.columns, strict=True))
    lists = {name: values for name, values in arrays.items() if is_list(values.type)}
    columns = {name: column_of(values) for name, values in arrays.items() if name not in lists}
    return Table(batch.num_rows, columns, lists=lists)
