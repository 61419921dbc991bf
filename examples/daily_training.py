"""Three days of two companies' routine, on generated Parquet parts, in the current folder.

The advertiser runs the command, and is killed on the second day. The platform calls the library.
"""

import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tf_labelguard as lg

HERE, ROWS = Path(__file__).parent, 2000
runpy.run_path(str(HERE / "certificates.py"))["make_certificates"](Path("certificates"))
build_model = runpy.run_path(str(HERE / "daily_model.py"))["build"]
with socket.create_server(("127.0.0.1", 0)) as free:
    ADDRESS = f"127.0.0.1:{free.getsockname()[1]}"


def clicks(day: int) -> pa.Table:
    """One day's clicks. On the site "lottery" nothing predicts a sale, so only a leak can."""
    rng = np.random.default_rng(day)
    site, campaign = rng.choice(["news", "games", "lottery"], ROWS), rng.integers(1, 21, ROWS)
    chance = np.where(site == "lottery", 0.3, np.where(campaign <= 5, 0.7, 0.05))
    return pa.table(
        {
            "id": [f"click-{day}-{row}" for row in range(ROWS)],
            "site": site,
            "campaign": campaign,
            "history": [rng.integers(1, 21, rng.integers(6)) for _ in range(ROWS)],
            "price": rng.random(ROWS),
            "converts": rng.random(ROWS) < chance,
            "is_late": rng.random(ROWS) < 0.2,
        }
    )


def write_parts(company: str, day: int, table: pa.Table) -> None:
    (folder := Path(company, f"day={day}")).mkdir(parents=True, exist_ok=True)
    for part, start in enumerate(range(0, len(table), 1000)):
        pq.write_table(table.slice(start, 1000), folder / f"part-{part}.parquet")


def write_day(day: int, today: int) -> None:
    """Each company lacks a tenth of the other's rows. A late conversion shows from the next day on."""
    table, lacking = clicks(day), ROWS // 11
    bought = table["converts"].to_numpy() & (~table["is_late"].to_numpy() | (day < today))
    write_parts("platform", day, table.select(["id", "site", "campaign", "history"])[lacking:])
    write_parts("advertiser", day, table.select(["id", "price"]).append_column("bought", [bought])[:-lacking])


def start_advertiser(window: str, warm_start: bool) -> subprocess.Popen:
    command = f"""party active advertiser/{window} --id id --label bought --match intersect --cut deep,wide
        --listen {ADDRESS} --cert certificates/active.pem --key certificates/active.key
        --ca certificates/ca.pem --peer passive.example --guard label-dp:1 --epochs 10 --batch-size 128
        --checkpoint-every 10 --out advertiser-out --json advertiser.json""".split()
    command += [f"--model={HERE / 'daily_model.py'}:build", *["--warm-start"] * warm_start]
    return subprocess.Popen([sys.executable, "-m", "tf_labelguard", *command])


def train(today: int) -> None:
    days = range(max(today - 1, 1), today + 1)  # The window overlaps yesterday's, which costs nothing more.
    for day in days:
        write_day(day, today)
    window = f"day=[{days[0]}-{today}]/*.parquet"
    advertisers = [start_advertiser(window, today > 1)]

    def kill_once(step: int, steps: int) -> None:
        if today == 2 and step == steps // 2:
            advertisers[0].kill()
            advertisers[0].wait()
            advertisers.append(start_advertiser(window, True))  # The same command resumes.

    tls = lg.parties.Tls(
        ca="certificates/ca.pem", certificate="certificates/passive.pem", key="certificates/passive.key"
    )
    try:
        lg.parties.connect(
            lg.protect(build_model(), cut=["deep", "wide"]).partner,
            f"platform/{window}",
            ids="id",
            address=ADDRESS,
            tls=tls,
            peer="active.example",
            match="intersect",
            warm_start=today > 1,
            out="platform-out",
            on_step=kill_once,
        )
        if advertisers[-1].wait():
            sys.exit("The advertiser's side failed.")
    finally:
        advertisers[-1].kill()


def score() -> np.ndarray:
    request = {"site": ["news", "news"], "campaign": [1, 20], "history": [[3, 0, 0, 0, 0]] * 2}
    request["price"] = [[0.5], [0.5]]
    with (
        lg.serving.Server("platform-out/model", name="partner", port=0, rest_port=0) as platform,
        lg.serving.Server("advertiser-out/model", name="head", port=0, rest_port=0) as advertiser,
        lg.serving.Client(f"127.0.0.1:{platform.port}", "partner") as partner,
        lg.serving.Client(f"127.0.0.1:{advertiser.port}", "head") as head,
    ):
        return lg.parties.score(partner, head, request)


for today in (1, 2, 3):
    train(today)
good, poor = score()
print(f"A good campaign converts at {good:.2f}, and a poor one at {poor:.2f}.")
