import pytest

from tf_labelguard.tabular import read_table


@pytest.fixture
def read(tmp_path):
    """Writes text or bytes to a file and reads it as a table."""

    def read(content, name="table.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, **options)

    return read
