"""Goes once the parties call `Table.from_arrow`."""

from tf_labelguard.tabular._table import Table

table_of = Table.from_arrow
