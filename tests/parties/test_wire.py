"""What the active party answers, and whom."""

import contextlib
import select
import socket
import subprocess
import sys
import threading

import grpc
import keras
import numpy as np
import pytest
from party_support import WIDTH, Active, Partner, cut_of, rows, small_head
from support import TESTS, norm_leak

import tf_labelguard as lg
from tf_labelguard._base._errors import InputError
from tf_labelguard.cli import main
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.parties.wire._caller import Caller

pytestmark = pytest.mark.usefixtures("no_exports")


def test_the_shipped_descriptor_is_that_of_the_schema(tmp_path):
    folder = TESTS.parent / "tf_labelguard" / "parties" / "wire"
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{folder}", f"-o{tmp_path}/out", "party.proto"]
    )
    assert (tmp_path / "out").read_bytes() == (folder / "party.binpb").read_bytes()


def test_a_repeated_step_gets_the_same_bytes_also_after_a_restart(tmp_path):
    options = {"checkpoint_every": 2, "batch_size": 150}
    with Active(tmp_path, model=(head := small_head()), **options) as active:
        partner = Partner(active)
        replies = [partner.step(step) for step in range(4)]
        assert partner.step(3) == replies[3]
        with pytest.raises(InputError, match="Another process"):
            lg.parties.serve(
                small_head(), rows(), ids="id", address="127.0.0.1:0", out=tmp_path, plaintext=True
            )
    shuffled = {name: values[::-1] for name, values in rows().items()}
    with Active(tmp_path, shuffled, restored := small_head(), **options) as active:
        partner = Partner(active)
        assert [partner.step(2), partner.step(3, embedding=None)] == replies[2:]
        np.testing.assert_equal(restored.get_weights(), head.get_weights())
        for step, values, message in (
            (3, np.zeros((len(partner.ids(3)), WIDTH)), "another embedding"),
            (1, None, "not answered twice"),
            (5, None, "out of turn"),
        ):
            with pytest.raises(InputError, match=message):
                partner.step(step, values)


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


def test_bad_requests_are_refused_alike_whatever_the_labels(tmp_path):
    class Noise:
        def SerializeToString(self):
            return b"\xff" * 9

    def refusals(out, data):
        with Active(out, data) as active:
            partner, found = Partner(active), []
            ones = np.ones((count := len(partner.ids(0)), WIDTH))
            wide = _protocol.Embedding(rows=count, width=WIDTH, values=ones.tobytes())
            sized = _protocol.Embedding(rows=count, width=WIDTH, free_sizes=[1])
            for method, request, message in (
                ("Step", partner.request(0, ones[:1]), f"{count} by 4"),
                ("Step", partner.request(0, embedding=wide), "float32"),
                ("Step", partner.request(0, embedding=sized), "free sizes"),
                ("Step", partner.request(0, embedding=None), f"{count} by 4"),
                ("Step", partner.request(0, ones * np.nan), "NaN"),
                ("Step", partner.request(0, np.ones((40_000, WIDTH))), "larger than max"),
                ("Step", partner.request(0, run="other"), "another run"),
                ("Step", Noise(), "parse"),
                ("Match", _protocol.Chunk(run=partner.plan.run), "not matching"),
                ("Finish", _protocol.FinishRequest(run=partner.plan.run), "Only 0 of"),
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


@pytest.mark.parametrize(
    ("greeting", "message"),
    [
        ({"ids": np.arange(1, 641)}, "IDs differ.*spell"),
        ({"match": "intersect"}, "match=exact"),
        ({"warm_start": True}, "warm_start"),
        ({"cut": cut_of(width=5)}, r"cuts differ.*\[None, 4\].*\[None, 5\]"),
        ({"cut": cut_of(dtype="float16")}, "cuts differ"),
        ({"cut": cut_of() + cut_of()}, "cuts differ"),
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


def test_a_peer_of_another_release_is_told_to_upgrade(tmp_path):
    with Active(tmp_path) as active:
        for version in (1, 2):
            send = Caller(active.address, None, 60)._channel.unary_unary(f"/{_protocol.SERVICE}/Hello")
            with pytest.raises(grpc.RpcError, match=f"not {version}. Upgrade tf_labelguard"):
                send(bytes([0x08, version]), timeout=60)
        with pytest.raises(InputError, match=r"another protocol than 3\. Upgrade"):
            Partner(active, protocol=4)
        assert Partner(active).step(0)


def test_only_the_named_peer_of_a_known_authority_is_let_in(tmp_path, tls):
    with pytest.raises(InputError, match="with `peer`"):
        Active(tmp_path, tls=tls("active")).__enter__()
    anonymous = lg.parties.Tls(ca=tmp_path / "ours/ca.pem")
    with Active(tmp_path, tls=tls("active"), peer="Passive.example") as active:
        for client in (tls("passive", own="theirs"), anonymous, None):
            with pytest.raises(
                InputError, match=r"No answer.*(trusts this side's certificate|`plaintext` too)"
            ):
                Partner(active, tls=client, timeout=0.5)
        for options in (
            {"tls": tls("passive", trusted="theirs")},
            {"tls": tls("passive"), "peer": "x.example"},
        ):
            with pytest.raises(InputError, match="cannot be trusted"):
                Partner(active, **options)
        with pytest.raises(InputError, match="not that of one `peer`"):
            Partner(active, np.arange(200), tls=tls("active"))  # Its other IDs end nothing.
        partner = Partner(active, tls=tls("passive"), peer="active.example")
        assert partner.step(0)
        with pytest.raises(InputError, match="not that of one `peer`"):
            Caller(active.address, tls("active"), 60).call("Step", partner.request(0, embedding=None))


def test_every_wait_has_a_deadline(tmp_path):
    with Active(tmp_path, timeout=0.1) as active, pytest.raises(InputError, match="nothing usable"):
        active.result()
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InputError, match="No answer"):
        Caller(f"127.0.0.1:{silent.getsockname()[1]}", None, 0.3).call("Step", _protocol.StepRequest())


@contextlib.contextmanager
def forwarded(active, first_connections):
    """Puts a forwarder in front of the active party. Its first connections are closed, or held silent."""
    (host, port), held = active.address.split(":"), []

    def forward():
        for fate in first_connections:
            held.append(line := server.accept()[0])
            if fate == "closed":
                line.close()
        with server.accept()[0] as near, socket.create_connection((host, int(port))) as far:
            while data := (line := select.select([near, far], [], [])[0][0]).recv(2**16):
                (far if line is near else near).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as server:
        active.address = f"127.0.0.1:{server.getsockname()[1]}"
        threading.Thread(target=forward, daemon=True).start()
        yield


@pytest.mark.parametrize("fates", [["closed"] * 5, pytest.param(["silent"], marks=pytest.mark.long)])
def test_a_forwarder_without_a_backend_or_a_silent_line_is_waited_out(tmp_path, fates):
    with Active(tmp_path) as active, forwarded(active, fates):
        assert Partner(active, timeout=60).step(0)


def test_calls_that_expired_do_not_shut_the_partner_out(tmp_path):
    may_go_on = threading.Event()
    with Active(tmp_path, on_step=lambda *_: may_go_on.wait(120)) as active:
        partner = Partner(active)
        send = partner.caller._channel.unary_unary(f"/{_protocol.SERVICE}/Step")
        try:
            for _ in range(20):
                with pytest.raises(grpc.RpcError) as error:
                    send(partner.request(0).SerializeToString(), timeout=0.1)
                assert error.value.code() == grpc.StatusCode.DEADLINE_EXCEEDED
        finally:
            may_go_on.set()
        assert partner.step(0)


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
        replies[0] = partner.call("Step", partner.request(0)).SerializeToString()
        hello = _protocol.Greeting(
            protocol=3, rows=640, match="exact", cut=cut_of(), ids_digest=partner.examples.digest
        )
        for _ in range(600):
            method = rng.choice(["Step", "Step", "Finish", "Hello", "Match"])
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
            if method == "Step":
                assert replies.setdefault(_protocol.StepRequest.FromString(body).step, reply) == reply
        assert partner.call("Hello", hello).next_step == len(replies) > 1
    assert refusals - {"ABORTED"} == {"INVALID_ARGUMENT", "FAILED_PRECONDITION"}
    assert sorted(replies) == list(range(len(replies)))
