import pytest
from party_support import without_exports


@pytest.fixture
def no_exports():
    with without_exports():
        yield
