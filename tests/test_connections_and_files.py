import errno
import os
import socket

import grpc
import pytest
from certificates import make_certificates

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import check_writable, create_secret, write_text
from tf_labelguard._base._tls import Tls, _is_this_machine, open_channel


@pytest.mark.parametrize("encrypted", [False, True])
def test_loopback_traffic_goes_to_no_proxy(tmp_path, monkeypatch, encrypted):
    make_certificates(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as proxy, socket.create_server(("127.0.0.1", 0)) as server:
        for name in ("grpc_proxy", "https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_grpc_proxy", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        tls = Tls(ca=tmp_path / "ca.pem") if encrypted else None
        with open_channel(f"127.0.0.1:{server.getsockname()[1]}", tls, []) as channel:
            connecting = grpc.channel_ready_future(channel)
            server.settimeout(60)
            server.accept()[0].close()
            connecting.cancel()
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_which_addresses_are_this_machine():
    here = ["localhost:1", "LOCALHOST.:1", "a.localhost:1", "127.8.0.1:1", "[::1]:1", "[::ffff:127.0.0.1]:1"]
    assert all(map(_is_this_machine, here))
    assert not any(map(_is_this_machine, ["localhost.example:1", "192.0.2.1:1", "[2001:db8::1]:1"]))


@pytest.mark.parametrize("write", [write_text, create_secret])
def test_a_full_disk_asks_for_space_and_not_for_another_path(tmp_path, monkeypatch, write):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match=r"No space left on device\. Free some space"):
        write(tmp_path / "file", "text")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("source", ["log/day=1/part.csv", "log", "log/*", "log/**/*.csv"])
def test_no_part_of_the_input_is_overwritten(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log/day=1").mkdir(parents=True)
    for name in ("log/day=1/part.csv", "result.json"):
        write_text(name, "text")
    check_writable("result.json", source=source)
    with pytest.raises(InputError, match="would be overwritten"):
        check_writable("log/day=1/part.csv", source=source)
