"""Runs the two sides in one process, over loopback."""

import contextlib
import queue
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pyarrow as pa

import tf_labelguard as lg
from tf_labelguard.cli import main
from tf_labelguard.parties import _protocol
from tf_labelguard.parties._caller import Caller
from tf_labelguard.parties._cut import CutSpec, CutTensor, pack_rows
from tf_labelguard.parties._ids import IdSet, id_numbers, id_texts
from tf_labelguard.parties._listener import Listener
from tf_labelguard.parties._matching import match_as_passive
from tf_labelguard.parties._schedule import BlockSchedule

WIDTH = 4


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return f"127.0.0.1:{taken.getsockname()[1]}"


def command(side, address, *options, file=None):
    place = f"--listen={address}" if side == "active" else f"--connect={address}"
    common = ["--id=id", "--plaintext", f"--out={side}", f"--json={side}.json", "--timeout=90"]
    return ["party", side, file or f"{side}.csv", place, *common, *options]


def run_both(active_options, passive_options=()):
    """Both exit codes, for active.csv and passive.csv in the current folder."""
    address = free_address()
    with ThreadPoolExecutor() as pool:
        active = pool.submit(main, command("active", address, *active_options))
        passive = pool.submit(main, command("passive", address, *passive_options))
        return active.result(), passive.result()


def small_head():
    """The cut's last column goes straight into the logit, so its gradient has the sign of the error."""
    cut = keras.Input([WIDTH])
    return keras.Model(cut, keras.layers.Dense(1)(cut[:, :-1]) + cut[:, -1:])


def small_partner():
    return keras.Sequential([keras.Input([1], name="x"), keras.layers.Dense(WIDTH)])


def rows(count=640, first=0):
    """An ID has the same feature and label in every window. The feature does not predict the label."""
    ids = np.arange(first, first + count)
    draws = np.random.default_rng(0).random((first + count, 2))[first:]
    return {"id": ids, "x": draws[:, 0].astype("float32"), "y": draws[:, 1] < 0.3}


def numbers_of(ids):
    return id_numbers(id_texts(pa.array(ids), "id"))


@contextlib.contextmanager
def without_exports():
    """An export takes seconds, and most tests do not look at it."""

    def export(model, folder, examples, **options):
        Path(folder).mkdir(exist_ok=True)
        return Path(tempfile.mkdtemp(dir=folder))

    with mock.patch.object(lg.serving, "export", export):
        yield


class Killed(Exception):
    pass


class Active:
    """`serve` in a thread. Leaving the block stops it between two requests, unless it has ended."""

    def __init__(self, out, data=None, model=None, **options):
        self.notices, self._stop, self._ports = [], threading.Event(), queue.Queue()
        self._arguments = model or small_head(), rows() if data is None else data
        self._options = {
            **{"ids": "id", "label": "y", "address": "127.0.0.1:0", "out": out, "timeout": 120},
            **{"plaintext": "tls" not in options, "epochs": 1, "batch_size": 128, "guard": "sum-kl"},
            **{"on_listen": self._ports.put, "on_notice": self.notices.append, **options},
        }

    def __enter__(self):
        answer_next = Listener.answer_next

        def answer_or_stop(*arguments):
            if self._stop.is_set():
                raise Killed
            return answer_next(*arguments)

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(Listener, "answer_next", answer_or_stop))
            pool = stack.enter_context(ThreadPoolExecutor(1))
            stack.callback(self._stop.set)
            self._served = pool.submit(lg.parties.serve, *self._arguments, **self._options)
            self._served.add_done_callback(lambda _: self._ports.put(None))
            if (port := self._ports.get()) is None:
                self._served.result()
            self.address, self._stack = f"127.0.0.1:{port}", stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def result(self):
        return self._served.result(240)

    def connect(self, out, data=None, model=None, **options):
        options = {"ids": "id", "address": self.address, "plaintext": "tls" not in options, **options}
        return lg.parties.connect(
            model or small_partner(), rows() if data is None else data, out=out, **options
        )


class Partner:
    """A passive party with no model. Step n's embedding is always the same."""

    def __init__(self, active, ids=None, *, tls=None, peer=None, timeout=120, **greeting):
        ids = rows()["id"] if ids is None else ids
        self._id_of = dict(zip(numbers_of(ids).tolist(), ids, strict=True))
        self.caller, self.replies = Caller(active.address, tls, timeout, peer), []
        self.examples = IdSet(None, [np.sort(numbers_of(ids))])
        cut = CutSpec((CutTensor("", (WIDTH,), "float32"),)).messages()
        self._greeting = {"protocol": 2, "rows": len(ids), "match": "exact", "cut": cut, **greeting}
        self.plan = self.hello(ids_digest=self.examples.digest)
        if self.plan.finished and self._greeting["match"] != "exact":
            self.plan = self.hello(declined_run=self.plan.run)
        if self.plan.matching:
            self.examples = match_as_passive(
                greeting["match"], self.examples, self.plan, self._exchange, None
            )
            self.plan = self.hello(matched_run=self.plan.run, ids_digest=self.examples.digest)
        self.schedule = BlockSchedule(self.plan, self.examples)

    def call(self, method, request, reply_type=_protocol.Matrix):
        self.replies.append(self.caller.call(method, request, reply_type))
        return self.replies[-1]

    def hello(self, **fields):
        return self.call("Hello", _protocol.HelloRequest(**{**self._greeting, **fields}), _protocol.Plan)

    def _exchange(self, request):
        return self.call("Match", request, _protocol.MatchReply)

    def ids(self, step):
        block, positions = self.schedule.train(step)
        return [self._id_of[number] for number in self.schedule.numbers(block)[positions].tolist()]

    def request(self, step, values=None, /, **fields):
        if values is None:
            values = np.random.default_rng(step).random((len(self.ids(step % self.schedule.steps)), WIDTH))
        pack_rows([values], matrix := _protocol.Matrix())
        return _protocol.Step(
            **{"protocol": 2, "run": self.plan.run, "step": step, "embedding": matrix, **fields}
        )

    def train(self, step, values=None, /, **fields):
        return self.call("Train", self.request(step, values, **fields)).values

    def finish(self):
        """The gradient that each ID got last."""
        received = {}
        for step in range(self.plan.next_step, self.schedule.steps):
            gradients = np.frombuffer(self.train(step), "<f4").reshape(-1, WIDTH)
            received.update(zip(self.ids(step), gradients, strict=True))
        for index in range(self.schedule.test_batches):
            values = np.random.default_rng(0).random((len(self.schedule.test(index)[1]), WIDTH))
            self.call("Evaluate", self.request(index, values), _protocol.Receipt)
        return received


def reports(received):
    """Under label DP the sign of the last column is the randomised label."""
    return {each: bool(gradient[-1] < 0) for each, gradient in received.items()}
