"""Runs both sides of `labelguard party` in one process, over loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor

from tf_labelguard.cli import main


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return f"127.0.0.1:{taken.getsockname()[1]}"


def command(side, address, *options, file=None):
    place = f"--listen={address}" if side == "active" else f"--connect={address}"
    common = ["--id=id", "--plaintext", f"--out={side}", f"--json={side}.json", "--timeout=120"]
    return ["party", side, file or f"{side}.csv", place, *common, *options]


def run_both(active_options, passive_options=()):
    """Both exit codes, for active.csv and passive.csv in the current folder."""
    address = free_address()
    with ThreadPoolExecutor() as pool:
        active = pool.submit(main, command("active", address, *active_options))
        passive = pool.submit(main, command("passive", address, *passive_options))
        return active.result(), passive.result()
