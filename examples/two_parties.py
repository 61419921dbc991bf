"""Trains a split model in two processes over mutual TLS, on generated data, in the current folder."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np

runpy.run_path(str(Path(__file__).with_name("certificates.py")))["make_certificates"](Path("certificates"))

rng = np.random.default_rng(0)
users = rng.integers(50, size=20_000)
bought = rng.random(len(users)) < np.where(users < 10, 0.6, 0.05)
Path("platform.csv").write_text("\n".join(["id,user", *(f"order-{i},u{u}" for i, u in enumerate(users))]))
Path("advertiser.csv").write_text(
    "\n".join(["id,bought", *(f"order-{i},{int(b)}" for i, b in enumerate(bought))])
)


def command(side: str, file: str) -> list[str]:
    tls = [f"--cert=certificates/{side}.pem", f"--key=certificates/{side}.key", "--ca=certificates/ca.pem"]
    return [sys.executable, "-m", "tf_labelguard", "party", side, file, "--id=id", *tls]


options = ["--label=bought", "--listen=127.0.0.1:0", "--epochs=3", "--peer=passive.example"]
with subprocess.Popen(
    [*command("active", "advertiser.csv"), *options], stdout=subprocess.PIPE, text=True
) as active:
    address = active.stdout.readline().split()[-1]
    if subprocess.run([*command("passive", "platform.csv"), f"--connect={address}"]).returncode:
        active.terminate()
    print(active.stdout.read())
sys.exit(active.returncode)
