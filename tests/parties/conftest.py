import pytest
from certificates import make_certificates
from party_support import without_exports

import tf_labelguard as lg


@pytest.fixture
def no_exports():
    with without_exports():
        yield


@pytest.fixture
def tls(tmp_path):
    """Gives a side's settings. "ours" and "theirs" are two authorities."""
    for name in ("ours", "theirs"):
        make_certificates(tmp_path / name, ["active", "passive", "second"])

    def tls(side, own="ours", trusted="ours"):
        pem, key = (tmp_path / own / f"{side}.{ending}" for ending in ("pem", "key"))
        return lg.parties.Tls(ca=tmp_path / trusted / "ca.pem", certificate=pem, key=key)

    return tls
