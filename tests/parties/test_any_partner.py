"""The protocol page's vectors, and a partner that shares no code with this package."""

import hashlib
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from certificates import make_certificates
from nacl import bindings
from party_support import Active, Partner, cut_of, free_address, id_set, numbers_of, rows
from support import TESTS

from tf_labelguard.parties.matching._intersection import Intersection, _point
from tf_labelguard.parties.rows._schedule import Schedule
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.reference import WideAndDeep

EXAMPLE = TESTS.parent / "examples/torch_partner.py"
# Runs the example where importing TensorFlow, Keras or this package is an error.
ALONE = (
    "import runpy, sys; sys.modules.update(dict.fromkeys(['tensorflow', 'keras', 'tf_labelguard'])); "
    "runpy.run_path(sys.argv.pop(1), run_name='__main__')"
)


def steps_of(count, **plan):
    examples = id_set(np.sort(numbers_of([f"order-{number}" for number in range(count)])))
    schedule = Schedule(_protocol.Plan(order_seed=bytes(16), **plan), examples)
    batches = map(schedule.batch, range(schedule.steps))
    return examples, [schedule.numbers(block)[positions] for _, block, positions in batches]


def test_the_pages_vectors_are_the_products():
    vectors = json.loads((TESTS.parent / "docs/protocol.md").read_text().split("```json")[1].split("```")[0])
    assert numbers_of(list(vectors["numbers"])).tolist() == list(vectors["numbers"].values())

    examples, steps = steps_of(12, epochs=2, batch_size=4, validates=True)
    assert examples.digest.hex() == vectors["twelve"]["digest"]
    expected = [numbers_of([f"order-{number}" for number in step]) for step in vectors["twelve"]["steps"]]
    np.testing.assert_equal(steps, expected)
    _, steps = steps_of(300_000, epochs=1, batch_size=1024)
    assert vectors["many"] == {
        "steps": len(steps),
        "sha256": hashlib.sha256(np.concatenate(steps)).hexdigest(),
    }

    number = numbers_of(["order-17"])
    blinded = Intersection(number, 1, b"\1" * 32).offer(0)
    assert _point(number.tobytes()).hex() == vectors["point"]
    assert blinded == bindings.crypto_scalarmult(b"\1" * 32, bytes.fromhex(vectors["point"]))
    assert blinded.hex() == vectors["blinded"]
    assert Intersection(number, 1, b"\2" * 32).answer(0, blinded).hex() == vectors["tag"]


def test_without_a_guard_the_sign_of_what_is_sent_is_the_label(tmp_path):
    """The control of the tests that read reports so. The rows' order is worked out from the page alone."""
    data, rng = rows(320), np.random.default_rng(0)
    numbers = [
        int.from_bytes(hashlib.blake2b(b"%d" % each, digest_size=8).digest(), "little") for each in data["id"]
    ]
    labels = np.array([label for number, label in sorted(zip(numbers, data["y"], strict=True)) if number % 5])
    with Active(tmp_path, data, WideAndDeep(), guard="none", batch_size=64) as active:
        partner = Partner(active, data["id"], cut=cut_of(width=129))
        keys = hashlib.shake_128(partner.plan.order_seed + b"epoch 0 block 0").digest(8 * len(labels))
        labels = labels[np.argsort(np.frombuffer(keys, "<u8"))]
        batches = np.array_split(labels, -(-len(labels) // 64))
        replies = [partner.step(step, rng.random((len(batch), 129))) for step, batch in enumerate(batches)]
    sent = np.frombuffer(b"".join(replies), "<f4").reshape(-1, 129)
    assert 0 < labels.sum() < len(labels)
    assert list(sent[:, -1] < 0) == list(labels)  # The last column goes straight into the logit.


@pytest.mark.long
@pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs torch")
def test_the_pytorch_partner_trains_over_mutual_tls_and_survives_a_kill(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_certificates(Path())
    rng, address = np.random.default_rng(0), free_address()
    site = rng.integers(20, size=5000)
    bought = rng.random(len(site)) < np.where(site < 5, 0.7, 0.05)
    Path("passive.csv").write_text("id,site\n" + "".join(f"order-{i},s{site[i]}\n" for i in range(4500)))
    Path("active.csv").write_text(
        "id,y\n" + "".join(f"order-{i},{bought[i] * 1}\n" for i in range(500, 5000))
    )

    def start(side, *words, **options):
        shared = [f"--cert={side}.pem", f"--key={side}.key", "--ca=ca.pem", "--id=id", "--match=intersect"]
        return subprocess.Popen([sys.executable, *words, f"{side}.csv", *shared], text=True, **options)

    def start_partner():
        return start(
            "passive",
            "-c",
            ALONE,
            EXAMPLE,
            "--groups",
            "site",
            f"--connect={address}",
            stdout=subprocess.PIPE,
        )

    flags = "--label=y --guard=pooled --peer=passive.example --json=active.json --epochs=4 --patience=2"
    flags += f" --batch-size=128 --checkpoint-every=10 --listen={address}"
    processes = [start("active", "-m", "tf_labelguard", "party", "active", *flags.split()), start_partner()]
    try:
        assert "Step 34 is done.\n" in processes[1].stdout
        processes[1].kill()
        processes.append(start_partner())
        printed = processes[2].communicate(timeout=400)[0]
        assert (processes[2].returncode, processes[0].wait(400)) == (0, 0)
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    assert int(printed.split()[1]) >= 30  # It went on from its checkpoint.
    result = json.loads(Path("active.json").read_text())
    assert (result["rows_matched"], Path("torch-partner/model-1.pt").exists()) == (4000, True)
    assert result["runs"][0]["test_auc"] > 0.8
