"""The guards that change the true gradient. As bare layers they are an identity going forward."""

import contextvars
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _compat
from tf_labelguard.guards import _handoff, _routes
from tf_labelguard.guards._follow import follow
from tf_labelguard.guards._guard import Guard
from tf_labelguard.guards._step_parts import Boundary, Crossing, HeadPass, Reply, RowNames, Target
from tf_labelguard.guards._tensors import dense, is_float, joined, split_like, without_gradient
from tf_labelguard.ops._batch import Guarded, double
from tf_labelguard.ops._cell import Cell
from tf_labelguard.ops._chacha import normals
from tf_labelguard.ops._distance_correlation import penalty as distance_correlation_penalty
from tf_labelguard.ops._inputs import as_rows, as_tensor, binary_labels, nan_unless, require, shaped_like
from tf_labelguard.ops._keys import KeyStream, secret_key, seeded_words
from tf_labelguard.ops._replicas import replica_count

_WIDEST = 2**20
_DRAWS, _MEMORY = "guard/draws", "guard/memory/"  # Names in a party's state.
# While `perturb` runs: its key, and the streams of that key which it has not used.
_draws: contextvars.ContextVar[tuple[tf.Tensor, Iterator[int]] | None] = contextvars.ContextVar(
    "draws", default=None
)
_TRACED_FOR_INFERENCE = (
    "This graph was traced for inference, so it has no label guard and must not be trained. "
    "Call the Keras model with training=True. To resume training, load a .keras file, not an export."
)
_ASKED_AGAIN = (
    "One forward pass through the guard was asked for two different gradients, and the partner could "
    "combine the answers. Add the losses first, and take one gradient."
)


class NoiseGuard(Guard):
    """The base for a guard of your own: implement `perturb`, and `get_config` if it has settings.

    Example:
        @lg.guards.register("gaussian", strength=10.0)
        class Gaussian(lg.NoiseGuard):
            def __init__(self, size, **kwargs):
                super().__init__(**kwargs)
                self.size = size

            def perturb(self, gradients, labels):
                deviation = self.size * tf.math.reduce_std(gradients)
                return gradients + deviation * self.normal_like(gradients)
    """

    _needs_labels = True
    _pools_replicas = True  # Whether its statistics are those of the global batch.

    def perturb(self, gradients: tf.Tensor, labels: tf.Tensor | None) -> tf.Tensor:
        """Returns what to send, for the true `gradients` as (rows, width) and a float 0 or 1 for each row."""
        raise NotImplementedError(f"{type(self).__name__} must implement perturb(gradients, labels).")

    def normal_like(self, tensor: tf.Tensor) -> tf.Tensor:
        """Standard normals from the secret stream. Those of `tf.random` can be predicted."""
        key, streams = _draws.get() or (self._key("portable"), itertools.count())
        draws = normals(key, next(streams), tf.size(tensor))
        return tf.cast(tf.reshape(draws, tf.shape(tensor)), tensor.dtype)

    def _memory_size(self, width: int | None) -> int:
        """How many numbers the guard keeps between batches. `width` is None if it may change."""
        return 0

    def _perturb(
        self, rows: tf.Tensor, labels: Any, loss: Any, key: tf.Tensor, memory: tf.Tensor, path: str
    ) -> Guarded:
        """The built-in guards override this, to keep `memory` between batches and to use both paths."""
        wide = rows if rows.dtype == tf.float64 else tf.cast(rows, tf.float32)
        if labels is not None:
            labels = binary_labels(labels, rows, "portable")
        # Its draws follow from `key`, so that a tape which asks again gets the same ones.
        before = _draws.set((key if key.shape[0] else self._key("portable"), itertools.count()))
        try:
            sent = tf.ensure_shape(self.perturb(wide, labels), rows.shape)
        finally:
            _draws.reset(before)
        sendable = tf.math.is_finite(tf.reduce_sum(wide))
        if labels is not None:
            sendable &= tf.math.is_finite(tf.reduce_sum(labels))
        power = tf.reduce_sum(tf.square(double(sent - wide))) / tf.reduce_sum(tf.square(double(wide)))
        report = tf.stack([power, double(math.nan), double(0)])
        return Guarded(tf.cast(nan_unless(sendable, sent), rows.dtype), memory, report)

    def _choose_path(self) -> str:
        if not (self.enabled and self._pools_replicas) or replica_count() == 1:
            return super()._choose_path()
        if self._wanted_path == "native":
            raise ValueError("The native path cannot pool statistics over replicas. Use path='auto'.")
        self._runtime.last_path = "portable"
        return "portable"

    @property
    def _penalised(self) -> bool:
        return self.enabled and bool(self.distance_correlation)

    @property
    def _wants_labels(self) -> bool:
        return (self.enabled and self._needs_labels) or self._penalised or bool(self._runtime.observers)

    def running_state(self) -> dict[str, np.ndarray]:
        cells = self._runtime.cells.items()
        return {name: (made.counter if name == _DRAWS else made).read().numpy() for name, made in cells}

    def restore_running_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Statistics that another mechanism kept are left out, and this one starts cold."""
        if _DRAWS in state and self._runtime.seed is not None:
            self._seeded_stream(self._runtime.seed).counter.write(state[_DRAWS])
        for name in (name for name in state if name.startswith(_MEMORY)):
            use, width = map(int, name.removeprefix(_MEMORY).split("/"))
            if len(state[name]) == self._memory_size(width or None):
                self._memory(width or None, use).write(state[name])

    def connect(self, boundary: Boundary) -> None:
        shapes = [spec.shape for spec in boundary.tensors.values() if spec.dtype.is_floating]
        _check_width(sum(math.prod(size or 1 for size in shape[1:]) for shape in shapes))
        super().connect(boundary)

    def check_targets(self, targets: Sequence[Target]) -> None:
        guarded = [target for target in targets if not target.public]
        if self.enabled and self._needs_labels and len(guarded) > 1:
            raise ValueError(
                f"{type(self).__name__} protects one binary label, but the outputs "
                f"{', '.join(repr(target.name) for target in guarded)} each have one. Name those that the "
                'partner knows in public=, or use guard="label-dp:1", which protects several.'
            )

    def admit(self, targets: Sequence[Target], row_names: RowNames) -> Any:
        """The checked labels. A check under XLA would make the host wait for each step."""
        if not self._wants_labels:
            return ()
        labels = next(target.labels for target in targets if not target.public)
        return binary_labels(labels, as_tensor("labels", labels), "portable")

    def reply(self, head: HeadPass) -> Reply:
        clean = head.clean()
        if not self.enabled and not self._wants_labels:
            return Reply(clean)
        target = next(target for target in head.targets if not target.public)
        loss = target.loss.inputs(target.labels, head.predictions[target.index], weighted=target.weighted)
        loss.is_alone = len(head.targets) == 1 and not self._penalised
        rows, embeddings = joined(clean), joined([*filter(is_float, head.cut)])
        if self._penalised:
            with tf.GradientTape() as tape:
                tape.watch(embeddings)
                penalty = self._penalty(embeddings, loss.labels) / replica_count()
            rows += dense(tape.gradient(penalty, embeddings), embeddings)
        candidates = (
            functools.partial(_candidates, rows, head.admitted, loss) if len(head.targets) == 1 else None
        )
        labels = tf.reshape(head.admitted, tf.shape(rows)[:1]) if self._wants_labels else None
        sent = self._send(rows, embeddings, labels, loss, candidates=candidates)
        return Reply(split_like(sent, clean))

    def build(self, inputs_shape: Any) -> None:
        if not all(size is None or isinstance(size, int) for size in inputs_shape):
            raise ValueError(
                f"As a bare layer, {type(self).__name__} guards one tensor. Use lg.protect, which takes "
                "several, or concatenate the partner's first."
            )
        _check_width(math.prod(size or 1 for size in inputs_shape[1:]))

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape

    def compute_output_spec(self, inputs: Any, labels: Any = None, training: Any = None) -> Any:
        return keras.KerasTensor(inputs.shape, inputs.dtype)

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: tf.Tensor, labels: Any = None, training: Any = None) -> tf.Tensor:
        if not is_float(inputs):
            if not self.enabled and not self._runtime.observers:
                return inputs
            raise ValueError(f"{type(self).__name__} guards one dense float tensor. Pad or cast the cut.")
        # `training` alone would fail open in a loop or a subclassed model that does not pass it.
        if not (tf.is_tensor(training) or training or _compat.tape_is_recording()):
            is_traced = self.enabled and not tf.executing_eagerly()
            return without_gradient(inputs, _TRACED_FOR_INFERENCE) if is_traced else inputs
        self._runtime.bare_tensors["cut"] = tf.TensorSpec(inputs.shape, inputs.dtype)
        if self.enabled or self._runtime.observers:
            follow(self)
        ticket = _handoff.Ticket(self, labels, self._wants_labels)
        if self.enabled and not tf.executing_eagerly():
            # A tape outside this function may run its gradient many times for one forward pass.
            ticket.drawn = self._key("portable"), self._memory(as_rows(inputs).shape[1], ticket.use).read()
        below = _routes.watched_below(inputs) if self.enabled else []
        answers: list[tuple[tf.Tensor, tf.Tensor]] = []

        def backward(gradient: tf.Tensor) -> tf.Tensor:
            gradient = dense(gradient, inputs)
            if self.enabled and not answers:
                _routes.refuse_routes(self, below, outputs)
            with self.collecting_errors() as checks:
                sent = self._backward(as_rows(gradient), inputs, ticket, answers)
            with tf.control_dependencies(checks):
                return tf.identity(shaped_like(sent, gradient))

        outputs = tf.custom_gradient(lambda cut: (tf.identity(cut), backward))(inputs)
        _routes.mark_as_gate(outputs)
        if self.enabled and tf.is_symbolic_tensor(outputs):
            ticket.gate = outputs
        if self._penalised:  # On the outputs, so that its gradient passes through the guard.
            if labels is None:
                ticket.penalty = functools.partial(self._penalty, outputs)
            else:
                self.add_loss(self._penalty(outputs, labels))
        return outputs

    def _penalty(self, outputs: tf.Tensor, labels: Any) -> tf.Tensor:
        rows = as_rows(outputs)
        y = binary_labels(labels, rows, "portable")
        return self.distance_correlation * distance_correlation_penalty(rows, tf.stack([1 - y, y], 1))

    def _backward(
        self,
        clean: tf.Tensor,
        inputs: tf.Tensor,
        ticket: _handoff.Ticket,
        answers: list[tuple[tf.Tensor, tf.Tensor]],
    ) -> tf.Tensor:
        """One forward pass gets one draw of noise, however often a tape asks."""
        ticket.close()
        loss, labels = None, None
        if ticket.wants_labels:
            loss = ticket.redeem()
            loss.is_alone = _routes.compiled_losses() <= 1 and not self._penalised
            loss.guard_calls = ticket.calls
            labels = binary_labels(loss.labels, clean, self._choose_path())
        send = functools.partial(self._send, clean, as_rows(inputs), labels, loss, ticket.use)
        if not self.enabled:
            return send()
        _routes.refuse_jacobian(self)
        if ticket.drawn is not None and ticket.graph is not _handoff.current_graph():
            key, memory = ticket.drawn
            return send(fixed=(_tied_to(key, clean), memory))
        if not answers:
            answers.append((clean, send(fixed=ticket.drawn)))
            return answers[0][1]
        first, sent = answers[0]
        same = tf.reduce_all((clean == first) | ~tf.math.is_finite(first))
        require(same, _ASKED_AGAIN)
        return nan_unless(same, sent)

    def _memory(self, width: int | None, use: int) -> Cell:
        size = self._memory_size(width)
        return self._runtime.cells.get(f"{_MEMORY}{use}/{width or 0}", lambda: Cell(np.zeros(size)))

    def _seeded_stream(self, seed: int) -> KeyStream:
        return self._runtime.cells.get(_DRAWS, lambda: KeyStream(seeded_words(seed)))

    def _key(self, path: str) -> tf.Tensor:
        seed = self._runtime.seed
        return secret_key(path) if seed is None else self._seeded_stream(seed).draw()

    def _send(
        self,
        clean: tf.Tensor,
        embeddings: tf.Tensor,
        labels: tf.Tensor | None,
        loss: _handoff.LossInputs | None,
        use: int = 0,
        *,
        fixed: tuple[tf.Tensor, tf.Tensor] | None = None,
        candidates: Callable[[], list[tf.Tensor] | None] | None = None,
    ) -> tf.Tensor:
        """`fixed` is a key and a memory to use in place of new ones."""
        path, width = self._choose_path(), clean.shape[1]
        sent, report = clean, double([0, math.nan, 0])
        if self.enabled:
            cell = self._memory(width, use)
            key, memory = fixed or (self._key(path), cell.read())
            sent, memory, report = self._perturb(clean, labels, loss, key, memory, path)
            with tf.control_dependencies([cell.write(memory)]):
                sent = tf.identity(sent)
        if labels is not None and self._runtime.observers:
            both = candidates() if candidates else None
            known = None if both is None else lambda: both
            for observer in self._runtime.observers:
                observer(Crossing(embeddings, clean, sent, labels, report, path, use, known))
        return sent


def _check_width(width: int) -> None:
    if width > _WIDEST:
        raise ValueError(f"The cut has {width:,} values a row, and the limit is {_WIDEST:,}. Narrow it.")


def _tied_to(key: tf.Tensor, clean: tf.Tensor) -> tf.Tensor:
    """The same key for the same gradient only, since equal noise on two gradients could be subtracted."""
    words = tf.cast(tf.bitcast(tf.reshape(tf.cast(clean, tf.float32), [-1]), tf.int32), tf.int64)
    checksum = tf.reduce_sum(words * (2 * tf.range(tf.size(words, tf.int64)) + 1))
    return key ^ tf.concat([tf.bitcast(checksum, tf.uint32), tf.zeros([8], tf.uint32)], 0)


def _candidates(clean: tf.Tensor, labels: tf.Tensor, loss: _handoff.LossInputs) -> list[tf.Tensor] | None:
    """A row's gradient is (p - y) J, so the other label's is -(1 - p) / p times this one, or the inverse."""
    if (probabilities := loss.probabilities()) is None:
        return None
    p = tf.clip_by_value(tf.cast(tf.reshape(probabilities, [-1, 1]), clean.dtype), 3e-7, 1 - 3e-7)
    positive = labels[:, None] == 1
    other = -clean * tf.where(positive, p / (1 - p), (1 - p) / p)
    return [tf.where(positive, other, clean), tf.where(positive, clean, other)]
