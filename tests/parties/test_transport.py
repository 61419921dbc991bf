import contextlib
import json
import multiprocessing
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import keras
import numpy as np
import pytest
from certificates import make_certificates
from support import TESTS, norm_leak

import tf_labelguard as lg
from tf_labelguard._errors import InputError
from tf_labelguard._tls import Tls
from tf_labelguard.cli import main
from tf_labelguard.guards import parse as parse_guard
from tf_labelguard.parties import _protocol
from tf_labelguard.parties._caller import Caller
from tf_labelguard.parties._listener import Listener
from tf_labelguard.parties._rows import Rows
from tf_labelguard.parties._run_active import ActiveRun, Terms
from tf_labelguard.parties._run_passive import greet, make_party, run_passive
from tf_labelguard.parties._store import Answered, Store
from tf_labelguard.serving._loaded import Loaded
from tf_labelguard.tabular import Column, Table, binary_labels, click_log, read_table

LOG = click_log(4000, 0)
CLICKS = LOG.columns["click"].values


def rows_of(table, names, first_id=0):
    ids = Column.from_codes(np.arange(table.rows), (str(first_id + i) for i in range(table.rows)))
    return Rows(Table(table.rows, {**table.columns, "id": ids}), "id", names)


def active(folder, guard="sum-kl", seed=None, epochs=1, every=100, labels=CLICKS):
    return ActiveRun(
        rows_of(LOG, []), labels, Terms(parse_guard(guard), epochs, 1024, every, seed), folder, "log"
    )


@contextlib.contextmanager
def connected(run, server=None, client=None):
    listener = Listener(run.answerer, "127.0.0.1:0", server, 4 * 129 * 1024)
    caller = Caller(f"127.0.0.1:{listener.port}", client, 60)
    with contextlib.closing(listener), contextlib.closing(caller):
        yield caller


def step(run, number, values=None, /, **fields):
    values = np.random.default_rng(number).random((800, 129)) if values is None else values
    fields = {"protocol": 1, "run": run.plan.run, "embedding": _protocol.pack(values), **fields}
    return _protocol.Step(step=number, **fields)


def train(caller, request):
    return caller.call("Train", request, _protocol.Matrix).values


def test_the_shipped_descriptor_is_that_of_the_schema(tmp_path):
    folder = TESTS.parent / "tf_labelguard" / "parties"
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{folder}", f"-o{tmp_path}/out", "party.proto"]
    )
    assert (tmp_path / "out").read_bytes() == (folder / "party.binpb").read_bytes()


def test_a_repeated_step_gets_the_same_bytes_also_after_a_restart(tmp_path):
    with connected(run := active(tmp_path, every=2)) as caller:
        replies = [train(caller, step(run, number)) for number in range(4)]
        assert train(caller, step(run, 3)) == replies[3]
        with pytest.raises(InputError, match="Another process"):
            active(tmp_path)
    weights = run.party.head.get_weights()
    run.store.close()
    with connected(run := active(tmp_path)) as caller:
        np.testing.assert_equal(run.party.head.get_weights(), weights)
        assert [train(caller, step(run, 2)), train(caller, step(run, 3, embedding=None))] == replies[2:]
        for request, message in (
            (step(run, 3, np.zeros((800, 129))), "another embedding"),
            (step(run, 1), "not answered twice"),
            (step(run, 4), "out of turn"),
        ):
            with pytest.raises(InputError, match=message):
                train(caller, request)
    run.answerer.step, state = run.store.checkpoint()  # Without the record, the same step gets new noise.
    run.party.restore(state)
    assert run.answerer.step == 2
    assert (
        run.answerer._learn(_protocol.unpack("", step(run, 2).embedding, (800, 129))).tobytes() != replies[2]
    )


@pytest.mark.parametrize(
    ("guard", "least", "most"), [("none", 0.85, 1), ("sum-kl", 0.5, 0.6), ("label-dp:1", 0.5, 0.76)]
)
def test_the_replies_carry_the_chosen_guard(tmp_path, guard, least, most):
    run = active(tmp_path, guard, seed=0)
    replies = [run.answerer.train(step(run, number)).values for number in range(4)]
    sent = np.frombuffer(b"".join(replies), "<f4").reshape(-1, 129)
    labels = CLICKS[rows_of(LOG, []).order][np.concatenate([run.schedule.rows(i) for i in range(4)])]
    assert sent.any()
    assert least <= norm_leak(sent, labels) <= most


def test_a_reused_record_file_holds_only_the_new_step(tmp_path):
    with contextlib.closing(Store(tmp_path)) as store:
        for number in range(2):
            store.record(number, Answered(b"a" * 32, b"long" * 9, b"more" * 9))
        files = {path.stat().st_ino for path in tmp_path.iterdir()}
        store.save_checkpoint(2, {})
        store.record(2, short := Answered(b"b" * 32, b"ask!", b"tell"))
        assert (tmp_path / "2.step").stat().st_ino in files
        assert [store.recorded(number) for number in range(3)] == [None, None, short]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2.step", "checkpoint.npz"]


def test_nothing_is_sent_that_could_not_be_recorded(tmp_path, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    run = active(tmp_path)
    with connected(run) as caller:
        caller._timeout = 2
        with monkeypatch.context() as patch, pytest.raises(InputError, match="No answer"):
            patch.setattr(run.store, "record", full)
            train(caller, step(run, 0))
        with pytest.raises(InputError, match="No answer"):
            train(caller, step(run, 1))


def test_bad_requests_are_refused_alike_whatever_the_labels(tmp_path):
    class Noise:
        def SerializeToString(self):
            return b"\xff" * 9

    def refusals(run):
        ones, found = np.ones((800, 129)), []
        wide = _protocol.Matrix(rows=800, width=129, values=ones.tobytes()[: 4 * 129 * 900])
        with connected(run) as caller:
            for method, request, message in (
                ("Train", step(run, 0, ones[:1]), "800 by 129"),
                ("Train", step(run, 0, embedding=wide), "float32"),
                ("Train", step(run, 0, embedding=None), "800 by 129"),
                ("Train", step(run, 0, ones * np.nan), "NaN"),
                ("Train", step(run, 0, np.ones((4000, 129))), "larger than max"),
                ("Train", step(run, 0, protocol=2), "protocol 1"),
                ("Train", step(run, 0, run="other"), "another run"),
                ("Train", Noise(), "parse"),
                ("Evaluate", step(run, 0), "once training is over"),
            ):
                with pytest.raises(InputError, match=message) as error:
                    caller.call(method, request, _protocol.Matrix)
                found.append(str(error.value))
        assert run.answerer.step == 0
        return found

    assert refusals(active(tmp_path)) == refusals(active(tmp_path / "flipped", labels=1 - CLICKS))


@pytest.mark.parametrize("steps", [1, 3], ids=["before a checkpoint", "after one"])
def test_labels_may_change_only_until_a_step_is_answered(tmp_path, steps):
    changed = np.concatenate([1 - CLICKS[:1], CLICKS[1:]])
    (idle := active(tmp_path, every=2, labels=changed)).store.close()
    run = active(tmp_path)
    assert run.store.folder == idle.store.folder  # Errors show the name, so it must not follow the labels.
    for number in range(steps):
        run.answerer.train(step(run, number))
    run.store.close()
    with pytest.raises(InputError, match=r"labels differ.*another --out"):
        active(tmp_path, labels=changed)
    assert active(tmp_path).answerer.step == steps


def test_other_ids_end_both_sides_before_any_training(tmp_path):
    run, ports = active(tmp_path), []
    with ThreadPoolExecutor() as pool:
        serving = pool.submit(run.serve, "127.0.0.1:0", None, 60, ports.append, lambda *_: None)
        while not ports:
            time.sleep(0.01)
        with pytest.raises(InputError, match="IDs differ"):
            greet(Caller(f"127.0.0.1:{ports[0]}", None, 60), rows_of(LOG, [], first_id=1))
        assert "IDs differ" in str(serving.exception())


def test_only_a_known_certificate_is_let_in(tmp_path):
    def tls(side, own="ours", trusted="ours"):
        pem, key = (tmp_path / own / f"{side}.{ending}" for ending in ("pem", "key"))
        return Tls(ca=tmp_path / trusted / "ca.pem", certificate=pem, key=key)

    for name in ("ours", "theirs"):
        make_certificates(tmp_path / name)
    run, rows = active(tmp_path), rows_of(LOG, [])
    with connected(run, tls("active"), tls("passive")) as caller:
        assert greet(caller, rows).run == run.plan.run
    anonymous = Tls(ca=tmp_path / "ours/ca.pem")
    for client in (tls("passive", own="theirs"), tls("passive", trusted="theirs"), anonymous, None):
        with connected(run, tls("active"), client) as caller, pytest.raises(InputError, match="rejects"):
            greet(caller, rows)


def test_every_wait_has_a_deadline(tmp_path):
    with pytest.raises(InputError, match="nothing usable"):
        active(tmp_path).serve("127.0.0.1:0", None, 0.1, print, print)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(InputError, match="No answer"):
        Caller(f"127.0.0.1:{silent.getsockname()[1]}", None, 0.3).call(
            "Train", _protocol.Step(), _protocol.Matrix
        )


def test_plaintext_needs_its_flag(capsys):
    assert main(["party", "passive", "file.csv", "--id=id", "--connect=127.0.0.1:1"]) == 2
    assert "--plaintext" in capsys.readouterr().err


def test_an_attack_on_the_received_bytes_agrees_with_the_monitor(tmp_path):
    run, received = active(tmp_path, "sum-kl-paper", seed=0, epochs=5), []
    with connected(run) as caller:
        call = caller.call
        caller.call = lambda method, *rest: received.append(call(method, *rest)) or received[-1]
        result = run_passive(
            caller, rows_of(LOG, ["user_id", "ad_id", "bid"]), tmp_path / "passive", 0, lambda *_: 0
        )
    sent = np.concatenate([np.frombuffer(r.values, "<f4") for r in received if hasattr(r, "values")])
    labels = CLICKS[rows_of(LOG, []).order][np.concatenate([run.schedule.rows(i) for i in range(20)])]
    attacked = lg.attacks.leak_report(sent.reshape(-1, 129), labels, batch_size=800)
    watched = run.store.document("result.json")["runs"][0]["leak_auc"]
    print(dict(attacked), watched)
    assert attacked["norm"] < 0.65 and watched["residual"] > 0.9
    for name in ("norm", "spectral", "residual"):
        assert watched[name] == pytest.approx(attacked[name], abs=0.05)
    raw = {"user_id": ["user1"], "ad_id": ["new"], "bid": [1.0]}
    assert Loaded(tmp_path / "passive/model/1").predict(raw)["partner_embedding"].shape == (1, 129)
    assert result["steps"] == 20


def write_halves(folder, table, theirs, mine):
    """The active party's rows are in another order."""
    for name, columns, order in (("passive", theirs, 1), ("active", mine, -1)):
        cells = [
            np.array(column.levels)[column.values] if column.levels else column.values
            for column in map(table.columns.get, columns)
        ]
        lines = [",".join(map(str, row)) for row in zip(range(table.rows), *cells, strict=True)][::order]
        (folder / f"{name}.csv").write_text("\n".join([",".join(["id", *columns]), *lines]))


class Processes:
    """Starts `labelguard party` from a process that has TensorFlow imported, which saves seconds."""

    def __init__(self, folder, out, *options):
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(
            [f"tf_labelguard.parties._run_{side}" for side in ("active", "passive")]
        )
        with socket.create_server(("127.0.0.1", 0)) as taken:
            address = f"127.0.0.1:{taken.getsockname()[1]}"
        self.out, self.running = folder / out, {}
        self.commands = {
            side: [
                "party",
                side,
                f"{folder}/{side}.csv",
                "--id=id",
                "--plaintext",
                f"--out={self.out / side}",
                *own,
            ]
            for side, own in (
                ("active", [f"--listen={address}", f"--json={folder}/result.json", "--seed=0", *options]),
                ("passive", [f"--connect={address}", "--seed=0"]),
            )
        }
        for side in self.commands:
            self.start(side)

    def start(self, side):
        self.running[side] = self.context.Process(target=main, args=[self.commands[side]], daemon=True)
        self.running[side].start()

    def answered(self):
        return max((int(path.stem) for path in self.out.glob("active/state/*/*.step")), default=-1)

    def weights(self):
        for process in self.running.values():
            process.join(240)
        return [
            [variable.numpy() for variable in Loaded(self.out / side / "model/1")._model.weights]
            for side in ("passive", "active")
        ]


def test_unguarded_two_processes_reach_the_joined_models_weights(data_dir, tmp_path):
    table = read_table(data_dir / "bank-additional-full.csv.gz", drop=["duration"])
    write_halves(tmp_path, table, list(table.columns)[:12], list(table.columns)[12:])
    processes = Processes(tmp_path, "out", "--label=y", "--guard=none", "--epochs=1")

    tables = [read_table(tmp_path / f"{side}.csv", categorical=["id"]) for side in ("passive", "active")]
    theirs, mine = (
        Rows(each, "id", [name for name in each.columns if name not in ("id", "y")]) for each in tables
    )
    labels = binary_labels(tables[1], "y").values
    run = ActiveRun(mine, labels, Terms(parse_guard("none"), 1, 1024, 100, 0), tmp_path / "joined", "")
    partner, head = make_party(theirs, run.schedule, 0).model, run.party.head
    joined = keras.Model([*partner.inputs, *head.inputs[1:]], head([partner.output, *head.inputs[1:]]))
    joined.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    for rows in map(run.schedule.rows, range(run.schedule.steps)):
        joined.train_on_batch([*theirs.inputs(rows), *mine.used(rows)], labels[mine.order][rows])

    for half, exported in zip((partner, head), processes.weights(), strict=True):
        for weight in half.get_weights():
            distance = min(np.abs(weight - other).max() for other in exported if other.shape == weight.shape)
            print(distance)
            assert distance < 1e-5
    assert json.loads((tmp_path / "result.json").read_text())["runs"][0]["test_auc"] > 0.7


@pytest.mark.long
def test_twenty_kills_leave_the_same_weights_as_an_unbroken_run(tmp_path):
    write_halves(tmp_path, LOG, ["user_id", "ad_id", "bid"], ["device", "hour", "click"])
    options = ["--label=click", "--guard=sum-kl", "--epochs=10", "--batch-size=128", "--checkpoint-every=7"]
    unbroken = Processes(tmp_path, "unbroken", *options).weights()
    processes, rng = Processes(tmp_path, "broken", *options), np.random.default_rng(0)
    for moment in np.sort(rng.integers(220, size=20)):
        deadline = time.monotonic() + 120
        while processes.answered() < moment:
            assert time.monotonic() < deadline
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.02))
        side = rng.choice(["active", "passive"])
        processes.running[side].kill()
        processes.running[side].join()
        processes.start(side)
    np.testing.assert_equal(processes.weights(), unbroken)


@pytest.mark.long
def test_the_example_trains_over_mutual_tls(tmp_path):
    example = [sys.executable, TESTS.parent / "examples" / "two_parties.py"]
    printed = subprocess.run(
        example, cwd=tmp_path, check=True, capture_output=True, text=True, timeout=400
    ).stdout
    assert float(printed.split("test AUC ")[1][:5]) > 0.75


def test_mangled_requests_are_refused_or_are_one_recorded_step(tmp_path):
    run, rng = active(tmp_path, epochs=100), np.random.default_rng(0)
    hello = _protocol.HelloRequest(protocol=1, rows=LOG.rows, ids_digest=rows_of(LOG, []).digest)
    refusals, replies = set(), {}
    with connected(run) as caller:
        for _ in range(600):
            method = rng.choice(["Train", "Train", "Evaluate", "Hello"])
            request = hello if method == "Hello" else step(run, max(0, run.answerer.step - rng.integers(2)))
            body = bytearray(request.SerializeToString())
            for place in rng.integers(min(len(body), 48), size=rng.integers(1, 4)):  # The fields' headers.
                body[place : place + rng.integers(3)] = rng.bytes(rng.integers(3))
            body = bytes(body[: rng.integers(len(body))] if rng.random() < 0.2 else body)
            before = run.answerer.step
            try:
                reply = caller._channel.unary_unary(f"/{_protocol.SERVICE}/{method}")(body, timeout=120)
            except grpc.RpcError as error:
                refusals.add(error.code().name)
                assert run.answerer.step == before
                continue
            if method == "Train":
                assert replies.setdefault(_protocol.Step.FromString(body).step, reply) == reply
        assert train(caller, step(run, run.answerer.step))
    assert refusals == {"INVALID_ARGUMENT", "FAILED_PRECONDITION"}
    assert sorted(replies) == list(range(run.answerer.step - 1)) != []
