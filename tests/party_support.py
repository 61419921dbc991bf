"""Runs the sides in one process, over loopback."""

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

import tf_labelguard as lg
from tf_labelguard._base._ids import id_numbers
from tf_labelguard.cli import main
from tf_labelguard.parties.matching._intersection import Intersection
from tf_labelguard.parties.matching._matching import without_dropped
from tf_labelguard.parties.rows._ids import IdSet
from tf_labelguard.parties.rows._schedule import Schedule, Use
from tf_labelguard.parties.wire import _protocol
from tf_labelguard.parties.wire._caller import Caller
from tf_labelguard.parties.wire._cut import pack_rows
from tf_labelguard.parties.wire._listener import Listener

WIDTH = 4


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return f"127.0.0.1:{taken.getsockname()[1]}"


def command(side, address, *options, file=None):
    place = f"--listen={address}" if side == "active" else f"--connect={address}"
    common = ["--id=id", "--plaintext", f"--out={side}", f"--json={side}.json", "--timeout=60"]
    return ["party", side, file or f"{side}.csv", place, *common, *options]


def run_both(active_options, passive_options=()):
    """Both exit codes, for active.csv and passive.csv in the current folder."""
    address = free_address()
    with ThreadPoolExecutor() as pool:
        active = pool.submit(main, command("active", address, *active_options))
        passive = pool.submit(main, command("passive", address, *passive_options))
        return active.result(), passive.result()


def together(*functions):
    """Runs them at once, and returns their results."""
    with ThreadPoolExecutor(len(functions)) as pool:
        return [each.result() for each in [pool.submit(function) for function in functions]]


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
    return id_numbers(np.asarray(ids).tolist())


def cut_of(name="", width=WIDTH, dtype="float32"):
    return [{"name": name, "shape": [width], "dtype": dtype}]


@contextlib.contextmanager
def without_exports():
    """An export takes seconds, and most tests do not look at it. Its stand-in holds only the run."""

    def export(model, folder, examples, *, run, **options):
        (version := Path(folder, "1")).mkdir(parents=True)
        (version / "run").write_text(run)
        return version

    with mock.patch.object(lg.serving, "export", export):
        yield


class Killed(Exception):
    pass


def kill_at(moment):
    """An `on_step` that ends its party there."""

    def on_step(step, steps):
        if step == moment:
            raise Killed

    return on_step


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

    def __init__(self, active, ids=None, *, tls=None, peer=None, timeout=120, joins=True, **greeting):
        ids = rows()["id"] if ids is None else ids
        self._id_of = dict(zip(numbers_of(ids).tolist(), ids, strict=True))
        self.caller, self.replies = Caller(active.address, tls, timeout, peer), []
        self.examples = id_set(np.sort(numbers_of(ids)))
        self._greeting = {"protocol": 3, "rows": len(ids), "match": "exact", "cut": cut_of(), **greeting}
        if joins:
            self.join()

    def join(self):
        self.plan = self.hello(ids_digest=self.examples.digest)
        if self.plan.finished and self._greeting["match"] == "partner":
            self.plan = self.hello(declined_run=self.plan.run)
        if self.plan.matching:
            self.match()
            self.plan = self.hello(matched_run=self.plan.run, ids_digest=self.examples.digest)
        self.examples = without_dropped(self.examples, self.plan.dropped, tempfile.gettempdir())
        self.schedule = Schedule(self.plan, self.examples)

    def match(self):
        numbers = self.examples.read(0, len(self.examples))
        if self._greeting["match"] == "partner":
            self.chunk("Match", offer=numbers.tobytes())
        else:
            side = Intersection(numbers, self.plan.rows, b"s" * 32)
            self.examples = id_set(side.call_through(lambda **fields: self.chunk("Match", **fields)))

    def call(self, method, request):
        if hasattr(request, "partner"):
            request.partner = self._greeting.get("partner", "")
        self.replies.append(self.caller.call(method, request))
        return self.replies[-1]

    def hello(self, **fields):
        return self.call("Hello", _protocol.Greeting(**{**self._greeting, **fields}))

    def chunk(self, method, **fields):
        return self.call(method, _protocol.Chunk(run=self.plan.run, **fields))

    def ids(self, step):
        _, block, positions = self.schedule.batch(step)
        return [self._id_of[number] for number in self.schedule.numbers(block)[positions].tolist()]

    def request(self, step, values=None, /, **fields):
        if values is None:
            values = np.random.default_rng(step).random((len(self.ids(step % self.schedule.steps)), WIDTH))
        pack_rows([values], embedding := _protocol.Embedding())
        return _protocol.StepRequest(**{"run": self.plan.run, "step": step, "embedding": embedding, **fields})

    def step(self, step, values=None, /, **fields):
        reply = self.call("Step", self.request(step, values, **fields))
        self.schedule.epochs = reply.epochs or self.schedule.epochs
        return reply.values

    def steps(self):
        """Takes the steps that are left, and returns the gradient that each ID got last."""
        received, step = {}, self.plan.next_step
        while step < self.schedule.steps:
            gradients = np.frombuffer(self.step(step), "<f4").reshape(-1, WIDTH)
            if self.schedule.batch(step)[0] is Use.TRAINING:
                received.update(zip(self.ids(step), gradients, strict=True))
            step += 1
        return received

    def conclude(self, published):
        self.call("Finish", _protocol.FinishRequest(run=self.plan.run, published=published))

    def finish(self):
        received = self.steps()
        self.conclude(published=False)
        self.conclude(published=True)
        return received


def id_set(numbers):
    return IdSet(tempfile.gettempdir(), [numbers])


def reports(received):
    """Under label DP the sign of the last column is the randomised label."""
    return {each: bool(gradient[-1] < 0) for each, gradient in received.items()}
