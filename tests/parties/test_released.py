"""What release 0.1.0 stored goes on, and a partner who still runs it connects.

Each archive holds both sides of a run on generated rows, stopped after 3 of 8 steps. Beside them are the
results that the release wrote when it went on, and its record of the last step.
"""

import hashlib
import json
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from party_support import command, free_address, run_both
from support import TESTS

from tf_labelguard.cli import main

GUARDS = {"label_dp": "label-dp:1", "sum_kl": "sum-kl"}


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def unpack(name):
        with tarfile.open(TESTS / "stored" / f"party_{name}_format_1.tar.xz") as archive:
            archive.extractall(filter="tar")
        return ["--label=bought", f"--guard={GUARDS[name]}", "--epochs=2", "--batch-size=64"]

    return unpack


def results():
    return [json.loads(Path(f"{side}.json").read_text()) for side in ("active", "passive")]


def assert_has_every_key(new, old):
    if isinstance(old, dict):
        for key in old:
            assert_has_every_key(new[key], old[key])
    elif isinstance(old, list) and old and isinstance(old[0], dict):
        assert_has_every_key(new[0], old[0])


@pytest.mark.long
@pytest.mark.parametrize("name", GUARDS)
def test_a_released_run_resumes_and_finishes(unpack, capsys, name):
    options = unpack(name)
    released = results()
    assert run_both(options) == (0, 0)
    assert "Step 0 of 8" not in capsys.readouterr().err
    for new, old in zip(results(), released, strict=True):
        assert_has_every_key(new, old)
        assert (new["rows"], new["export"]) == (old["rows"], old["export"])
    if name == "label_dp":  # The key fixes every draw, so the run ends where the release's did.
        new, old = results()[0]["runs"][0], released[0]["runs"][0]
        assert new["log_loss"] == pytest.approx(old["log_loss"], abs=1e-4)


@pytest.mark.long
def test_a_warm_start_goes_on_from_a_released_run_and_counts_its_epsilon(unpack, no_exports):
    options = unpack("label_dp")
    assert run_both(options) == (0, 0)
    assert run_both([*options, "--warm-start"], ["--warm-start"]) == (0, 0)
    assert results()[0]["privacy"]["epsilon"] == 2


@pytest.mark.long
def test_a_released_run_that_is_not_resumed_still_counts(unpack, no_exports, capsys):
    assert run_both([*unpack("label_dp"), "--epochs=1"]) == (0, 0)
    assert "is not resumed" in capsys.readouterr().err
    assert results()[0]["privacy"]["epsilon"] == 2


@pytest.mark.parametrize("name", ["labels.key", "checkpoint.npz", "run.json", "active.csv"])
def test_a_released_run_with_a_lost_file_or_other_labels_is_refused(unpack, capsys, name):
    options, path = unpack("label_dp"), next(Path().glob(f"active/state/*/{name}"), Path(name))
    if name == "active.csv":
        path.write_text(path.read_text().replace(",1\n", ",0\n", 1))
    else:
        path.unlink()
    assert main(command("active", "127.0.0.1:0", *options)) == 2
    assert ("labels differ" if name == "active.csv" else f"{name} is missing") in capsys.readouterr().err
    assert list(Path().glob("active/state/*/2.step"))


class ReleasedPartner:
    """Speaks protocol 1 from its own copy of the schema."""

    def __init__(self, address):
        pool = descriptor_pool.DescriptorPool()
        stored = (TESTS / "stored" / "party_protocol_1.binpb").read_bytes()
        self.types = message_factory.GetMessages(
            descriptor_pb2.FileDescriptorSet.FromString(stored).file, pool
        )
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 200)]
        self.channel = grpc.insecure_channel(address, options)
        ids = sorted(f"e{index}".encode() for index in range(320))
        digest = hashlib.sha256(b"".join(len(text).to_bytes(4, "little") + text for text in ids)).digest()
        self.plan = self.call("Hello", "HelloRequest", "Plan", rows=320, ids_digest=digest)
        self.ids = np.array(ids)

    def call(self, method, request_type, reply_type, **fields):
        body = self.types[f"labelguard.party.{request_type}"](protocol=1, **fields).SerializeToString()
        send = self.channel.unary_unary(f"/labelguard.party.Split/{method}")
        reply = send(body, timeout=120, wait_for_ready=True)
        return self.types[f"labelguard.party.{reply_type}"].FromString(reply)

    def step(self, method, number, values=None):
        fields = {"run": self.plan.run, "step": number}
        if values is not None:
            fields["embedding"] = {"rows": 64, "width": 129, "values": values.astype("<f4").tobytes()}
        return self.call(method, "Step", "Matrix" if method == "Train" else "Receipt", **fields)

    def shuffled(self, count, purpose):
        keys = hashlib.shake_128(self.plan.order_seed + purpose.encode()).digest(8 * count)
        return np.argsort(np.frombuffer(keys, "<u8"), kind="stable")

    def finish(self, first):
        rng = np.random.default_rng(0)
        sent = [self.step("Train", number, rng.random((64, 129))).values for number in range(first, 8)]
        assert self.step("Evaluate", 0, rng.random((64, 129))).finished
        return np.frombuffer(b"".join(sent), "<f4").reshape(-1, 129)


def test_a_released_partner_gets_the_recorded_reply_and_finishes(unpack):
    options, address = unpack("sum_kl"), free_address()
    record = next(Path("active").glob("state/*/2.step")).read_bytes()
    with ThreadPoolExecutor() as pool:
        active = pool.submit(main, command("active", address, *options))
        partner = ReleasedPartner(address)
        assert partner.plan.next_step == 3
        assert partner.step("Train", 2).values == record[-64 * 129 * 4 :]
        assert partner.finish(3).any()
        assert active.result() == 0


def test_a_released_partner_begins_a_run_on_the_released_batches(unpack):
    options, address = unpack("sum_kl"), free_address()
    shutil.rmtree("active")
    with ThreadPoolExecutor() as pool:
        active = pool.submit(main, command("active", address, *options, "--guard=none"))
        partner = ReleasedPartner(address)
        sent = partner.finish(0)
        assert active.result() == 0
    bought = {line.split(",")[0].encode(): line[-1] == "1" for line in Path("active.csv").read_text().split()}
    train = partner.ids[partner.shuffled(320, "split")[:256]]
    labels = [bought[text] for text in train[partner.shuffled(256, "epoch 0")]]
    assert list(sent[:256, -1] < 0) == labels  # The last column goes straight into the logit.
