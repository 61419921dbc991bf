"""What the active party answers, and whom."""

import socket
import subprocess
import sys

import grpc
import keras
import numpy as np
import pytest
from certificates import make_certificates
from party_support import WIDTH, Active, Partner, rows, small_head
from support import TESTS, norm_leak

import tf_labelguard as lg
from tf_labelguard._base._errors import InputError
from tf_labelguard.cli import main
from tf_labelguard.parties import _protocol
from tf_labelguard.parties._caller import Caller
from tf_labelguard.parties._cut import CutSpec, CutTensor

pytestmark = pytest.mark.usefixtures("no_exports")


def test_the_shipped_descriptor_is_that_of_the_schema(tmp_path):
    folder = TESTS.parent / "tf_labelguard" / "parties"
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{folder}", f"-o{tmp_path}/out", "party.proto"]
    )
    assert (tmp_path / "out").read_bytes() == (folder / "party.binpb").read_bytes()


def test_a_repeated_step_gets_the_same_bytes_also_after_a_restart(tmp_path):
    options = {"checkpoint_every": 2, "batch_size": 150}
    with Active(tmp_path, model=(head := small_head()), **options) as active:
        partner = Partner(active)
        replies = [partner.train(step) for step in range(4)]
        assert partner.train(3) == replies[3]
        with pytest.raises(InputError, match="Another process"):
            lg.parties.serve(
                small_head(), rows(), ids="id", address="127.0.0.1:0", out=tmp_path, plaintext=True
            )
    shuffled = {name: values[::-1] for name, values in rows().items()}
    with Active(tmp_path, shuffled, restored := small_head(), **options) as active:
        partner = Partner(active)
        assert [partner.train(2), partner.train(3, embedding=None)] == replies[2:]
        np.testing.assert_equal(restored.get_weights(), head.get_weights())
        for step, values, message in (
            (3, np.zeros((len(partner.ids(3)), WIDTH)), "another embedding"),
            (1, None, "not answered twice"),
            (4, None, "out of turn"),
        ):
            with pytest.raises(InputError, match=message):
                partner.train(step, values)


@pytest.mark.parametrize(
    ("guard", "least", "most"), [("none", 0.85, 1), ("sum-kl", 0.5, 0.62), ("label-dp:1", 0.5, 0.76)]
)
def test_the_replies_carry_the_chosen_guard_and_the_monitor_agrees(tmp_path, guard, least, most):
    data, head = rows(5000), small_head()
    head.set_weights([np.full((WIDTH - 1, 1), 0.1), np.array([-1.5])])
    with Active(tmp_path, data, head, guard=guard, seed=0, batch_size=1024) as active:
        received = Partner(active, data["id"]).finish()
        (run,) = active.result()["runs"]
    sent = np.array(list(received.values()))
    assert sent.any()
    assert least <= (leak := norm_leak(sent, data["y"][list(received)])) <= most
    assert run["leak_auc"]["norm"] == pytest.approx(leak, abs=0.05)
    assert any("can learn every label" in notice for notice in active.notices)


def test_bad_requests_are_refused_alike_whatever_the_labels(tmp_path):
    class Noise:
        def SerializeToString(self):
            return b"\xff" * 9

    def refusals(out, data):
        with Active(out, data) as active:
            partner, found = Partner(active), []
            ones = np.ones((count := len(partner.ids(0)), WIDTH))
            wide = _protocol.Matrix(rows=count, width=WIDTH, values=ones.tobytes())
            sized = _protocol.Matrix(rows=count, width=WIDTH, free_sizes=[1])
            for method, request, message in (
                ("Train", partner.request(0, ones[:1]), f"{count} by 4"),
                ("Train", partner.request(0, embedding=wide), "float32"),
                ("Train", partner.request(0, embedding=sized), "free sizes"),
                ("Train", partner.request(0, embedding=None), f"{count} by 4"),
                ("Train", partner.request(0, ones * np.nan), "NaN"),
                ("Train", partner.request(0, np.ones((40_000, WIDTH))), "larger than max"),
                ("Train", partner.request(0, protocol=3), "protocol 2"),
                ("Train", partner.request(0, run="other"), "another run"),
                ("Train", Noise(), "parse"),
                ("Match", _protocol.MatchRequest(protocol=2, run=partner.plan.run), "not matching"),
                ("Evaluate", partner.request(0), "once training is over"),
            ):
                with pytest.raises(InputError, match=message) as error:
                    partner.call(method, request)
                found.append(str(error.value))
            assert partner.hello(ids_digest=partner.examples.digest).next_step == 0
        return found

    flipped = {**rows(), "y": ~rows()["y"]}
    assert refusals(tmp_path / "a", rows()) == refusals(tmp_path / "b", flipped)
    names = [[path.name for path in (tmp_path / out).glob("state/0*")] for out in "ab"]
    assert names[0] == names[1] != []  # Errors show a run's folder, so its name must not follow the labels.


def cut(name="", width=WIDTH, dtype="float32"):
    return CutSpec((CutTensor(name, (width,), dtype),)).messages()


@pytest.mark.parametrize(
    ("greeting", "message"),
    [
        ({"ids": np.arange(1, 641)}, "IDs differ.*spell"),
        ({"match": "intersect"}, "match=exact"),
        ({"warm_start": True}, "warm_start"),
        ({"cut": cut(width=5)}, r"cuts differ.*\[None, 4\].*\[None, 5\]"),
        ({"cut": cut(dtype="float16")}, "cuts differ"),
        ({"cut": cut() + cut()}, "cuts differ"),
    ],
)
def test_a_disagreement_ends_both_sides_before_any_training(tmp_path, greeting, message):
    with Active(tmp_path) as active:
        with pytest.raises(InputError, match=message):
            Partner(active, **greeting)
        with pytest.raises(InputError, match=message):
            active.result()
    assert not list(tmp_path.glob("state/0*"))


def test_the_names_of_the_cut_must_agree(tmp_path):
    def model(name):
        x = keras.Input([1], name="x")
        whole = keras.Model(x, keras.layers.Dense(1)(keras.layers.Dense(WIDTH, name=name)(x)))
        return lg.protect(whole, cut=name, guard="sum-kl")

    with (
        Active(tmp_path / "active", model=model("deep").head) as active,
        pytest.raises(InputError, match=r"cuts differ: deep.* wide"),
    ):
        active.connect(tmp_path / "passive", model=model("wide").partner)


@pytest.fixture
def tls(tmp_path):
    for name in ("ours", "theirs"):
        make_certificates(tmp_path / name)

    def tls(side, own="ours", trusted="ours"):
        pem, key = (tmp_path / own / f"{side}.{ending}" for ending in ("pem", "key"))
        return lg.parties.Tls(ca=tmp_path / trusted / "ca.pem", certificate=pem, key=key)

    return tls


def test_only_a_known_authority_is_let_in(tmp_path, tls):
    anonymous = lg.parties.Tls(ca=tmp_path / "ours/ca.pem")
    with Active(tmp_path, tls=tls("active")) as active:
        for client in (tls("passive", own="theirs"), tls("passive", trusted="theirs"), anonymous, None):
            with pytest.raises(InputError, match="rejects"):
                Partner(active, tls=client)
        with pytest.raises(InputError, match=r"rejects.*passive\.example"):
            Partner(active, tls=tls("passive"), peer="passive.example")
        assert Partner(active, tls=tls("passive"), peer="active.example").train(0)


@pytest.mark.parametrize("peer", ["passive.example", "passive", None])
def test_another_certificate_of_the_authority_gets_nothing_and_ends_nothing(tmp_path, tls, peer):
    other = tls("active")
    with Active(tmp_path, tls=tls("active"), peer=peer) as active:
        with pytest.raises(InputError, match="names as its `peer`" if peer else "IDs differ"):
            Partner(active, np.arange(200), tls=other)
        partner = Partner(active, tls=tls("passive"))
        reply = partner.train(0)
        assert any("first certificate" in notice for notice in active.notices) == (peer is None)
    with Active(tmp_path, tls=tls("active")) as active:  # The folder remembers whom it accepted.
        for method, request in (
            ("Train", partner.request(0, embedding=None)),
            ("Hello", _protocol.HelloRequest(protocol=2)),
        ):
            with pytest.raises(InputError, match="names as its `peer`"):
                Caller(active.address, other, 60).call(method, request, _protocol.Matrix)
        assert Partner(active, tls=tls("passive")).train(0) == reply


def test_every_wait_has_a_deadline(tmp_path):
    with Active(tmp_path, timeout=0.1) as active, pytest.raises(InputError, match="nothing usable"):
        active.result()
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InputError, match="No answer"):
        Caller(f"127.0.0.1:{silent.getsockname()[1]}", None, 0.3).call(
            "Train", _protocol.Step(), _protocol.Matrix
        )


def test_plaintext_needs_its_flag(capsys):
    assert main(["party", "passive", "file.csv", "--id=id", "--connect=127.0.0.1:1"]) == 2
    assert "--plaintext" in capsys.readouterr().err
    with pytest.raises(InputError, match="plaintext"):
        lg.parties.serve(small_head(), rows(), ids="id", address="127.0.0.1:0")


@pytest.mark.long
def test_mangled_requests_are_refused_or_are_one_recorded_step(tmp_path):
    rng, refusals, replies = np.random.default_rng(0), set(), {}
    with Active(tmp_path, epochs=100) as active:
        partner = Partner(active)
        replies[0] = partner.call("Train", partner.request(0)).SerializeToString()
        hello = _protocol.HelloRequest(
            protocol=2, rows=640, match="exact", cut=cut(), ids_digest=partner.examples.digest
        )
        for _ in range(600):
            method = rng.choice(["Train", "Train", "Evaluate", "Hello", "Match"])
            request = hello if method == "Hello" else partner.request(len(replies) - rng.integers(2))
            body = bytearray(request.SerializeToString())
            for place in rng.integers(min(len(body), 48), size=rng.integers(1, 4)):  # The fields' headers.
                body[place : place + rng.integers(3)] = rng.bytes(rng.integers(3))
            body = bytes(body[: rng.integers(len(body))] if rng.random() < 0.2 else body)
            try:
                reply = partner.caller._channel.unary_unary(f"/{_protocol.SERVICE}/{method}")(
                    body, timeout=120
                )
            except grpc.RpcError as error:
                refusals.add(error.code().name)
                continue
            if method == "Train":
                assert replies.setdefault(_protocol.Step.FromString(body).step, reply) == reply
        assert partner.call("Hello", hello, _protocol.Plan).next_step == len(replies) > 1
    assert refusals - {"ABORTED"} == {"INVALID_ARGUMENT", "FAILED_PRECONDITION"}
    assert sorted(replies) == list(range(len(replies)))
