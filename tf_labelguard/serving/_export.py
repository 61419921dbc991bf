"""Traces, verifies and publishes a model."""

import contextlib
import errno
import functools
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks, _publish
from tf_labelguard._base._compat import all_layers
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import write_json
from tf_labelguard.serving._loaded import Loaded
from tf_labelguard.serving._protocol import Arrays, alias_names, check_run
from tf_labelguard.serving._saved_model import Tensors, Traced, host_ops, require_stock
from tf_labelguard.serving._signature import Inputs, model_inputs, named_outputs

_CARD_FORMAT = 1
# What the layers that have such a setting are told while they are traced. Beside a GPU, Keras would trace an
# LSTM to an op that no CPU can run. A release would digest its weights at each request.
_SERVED_SETTINGS = {"use_cudnn": False, "weights_may_change": False}
Predict = Callable[[Mapping[str, Any]], Arrays]


class _Blunting(NamedTuple):
    """Serves less than a model's exact probabilities, unless `decimals` is None."""

    decimals: int | None
    label_only: bool

    def _picks_a_class(self, scores: tf.Tensor | np.ndarray) -> bool:
        return self.label_only and len(scores.shape) == 2 and (scores.shape[1] or 1) > 1

    def apply(self, scores: tf.Tensor) -> tf.Tensor:
        if self._picks_a_class(scores):
            return tf.one_hot(tf.argmax(scores, 1), scores.shape[1])
        if self.decimals is None:
            return scores
        return tf.round(scores * 10.0**self.decimals) / 10.0**self.decimals

    def agrees(self, served: np.ndarray, exact: np.ndarray, tolerance: float) -> bool:
        """Whether `served` is what `apply` gives for some scores within `tolerance` of `exact`."""
        if served.shape != exact.shape or exact.dtype != np.float32:
            return np.array_equal(served, exact)
        if self._picks_a_class(exact):
            return bool(np.all((served * exact).sum(1) >= exact.max(1) - tolerance))
        rounding = 0 if self.decimals is None else 0.5 / 10**self.decimals
        return bool(np.isfinite(exact).all() and np.allclose(served, exact, tolerance, tolerance + rounding))


def export(
    model: keras.Model,
    folder: str | os.PathLike[str],
    examples: Any,
    *,
    card: Mapping[str, Any] | Callable[[Predict], Mapping[str, Any]] | None = None,
    run: str | None = None,
    decimals: int | None = None,
    label_only: bool = False,
) -> Path:
    """Publishes `model` as the next version under `folder`, and returns that version's path.

    The version appears whole or not at all. It holds inference only: no guard, label input or secret.

    Args:
        model: Any Keras model: a released extractor, a guarded model, or either half of one.
        folder: Holds the numbered versions, as TF Serving expects. It is created if need be.
        examples: A few input rows, as an array, a list of them or a dict. The export must give what
            `model.predict` gives for them. They set what the model does not declare, and are not stored.
        card: Facts for the model card. A function gets the export's own `predict` and returns them; if it
            raises, nothing is published.
        run: Names the training that made the model, so that a client can tell which halves belong together.
        decimals: Rounds the output probabilities, which blunts membership attacks.
        label_only: Serves only the predicted class: 0 or 1, or a one-hot row.

    Example:
        model = keras.Sequential([keras.Input([2], name="x"), keras.layers.Dense(1, "sigmoid")])
        assert lg.serving.export(model, "shop", np.ones((1, 2))).name == "1"

        with lg.serving.Server("shop", port=0, rest_port=0) as server:
            with lg.serving.Client(f"127.0.0.1:{server.port}", "shop") as client:
                print(client.predict({"x": [[0.5, 2.0]]})["output"])
    """
    _checks.not_keras_2(model=model)
    check_run(run)
    require_local(folder)
    if decimals is not None and _checks.count("decimals", decimals, least=0) > 30:
        raise ValueError(f"decimals must be at most 30, but is {decimals}.")
    blunting, inputs = _Blunting(0 if label_only else decimals, label_only), model_inputs(model, examples)
    with _as_served(model):
        expected = _predicted(model, inputs)
        if blunting.decimals is not None and not all(map(_are_probabilities, expected.values())):
            raise ValueError("decimals and label_only need probabilities. End in a sigmoid or softmax.")
        serve = _trace(model, inputs, inputs.specs, blunting)
        read = serve.read_inputs() or set(inputs.specs) - set(inputs.not_given)
        if unread := [name for name in inputs.specs if name not in read]:
            serve = _trace(model, inputs, read, blunting)
    if lacking := [name for name in inputs.not_given if name in read]:
        raise ValueError(f"examples has no rows for the inputs {lacking}. Add them.")
    graph = serve.function.graph.as_graph_def()
    require_stock(graph)
    rows = {name: tf.cast(inputs.examples[name], spec.dtype) for name, spec in serve.specs.items()}
    about = {
        "format": _CARD_FORMAT,
        "inputs": {name: _describe(spec) for name, spec in serve.specs.items()},
        "outputs": {name: _describe(serve.function.structured_outputs[name]) for name in expected},
        "unread_inputs": unread,
        "host_ops": host_ops(graph),
        "decimals": decimals,
        "label_only": label_only,
        **({} if run is None else {"run": run}),
        "versions": {"tensorflow": tf.__version__, "tf_labelguard": metadata.version("tf_labelguard")},
    }
    with _publish.draft(Path(folder)) as path, _with_os_errors():
        serve.save(model, path, alias_names(run, unread))
        (extra := path / "assets.extra").mkdir()
        loaded = Loaded(path)
        _verify(loaded, rows, expected, functools.partial(blunting.agrees, tolerance=_tolerance(model)))
        with tf.device("CPU"):
            on_cpu = _checked_on_cpu(path, rows) if tf.config.list_logical_devices("GPU") else loaded
            on_cpu.write_warm_up(rows)
        facts = card(loaded.predict) if callable(card) else card
        write_json(extra / "model_card.json", {**_privacy(model), **(facts or {}), **about})
        return _publish.publish(path)


def require_local(folder: str | os.PathLike[str]) -> None:
    if re.match(r"\w+://", str(folder)):
        raise InputError(
            f"{folder} is a URL, where a version cannot appear in one step. Export to a local folder, and "
            "copy the version from there."
        )


def _are_probabilities(x: np.ndarray) -> bool:
    return x.dtype == np.float32 and bool(np.all((x >= 0) & (x <= 1)))


def _widened(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32) if x.dtype.is_floating else x


def _predicted(model: keras.layers.Layer, inputs: Inputs) -> Arrays:
    x = inputs.packed(inputs.examples)
    if isinstance(model, keras.Model):
        # In a dataset the rows keep their types. Given as arrays, float64 would be rounded to float32.
        outputs = model.predict(tf.data.Dataset.from_tensors((x,)), verbose=0)
    else:
        outputs = model(x, training=False)
    return {name: _widened(tf.constant(x)).numpy() for name, x in named_outputs(model, outputs).items()}


@contextlib.contextmanager
def _as_served(model: keras.layers.Layer) -> Iterator[None]:
    """Also turns off XLA, which Keras chooses beside a GPU. It has no text, and no server uses it."""
    changes: list[tuple[object, str, bool | None]] = [
        (layer, *setting) for layer in all_layers(model) for setting in _SERVED_SETTINGS.items()
    ]
    changes += [(model, "jit_compile", False), (model, "predict_function", None)]
    with contextlib.ExitStack() as undo:
        for layer, name, value in changes:
            if hasattr(layer, name):
                undo.callback(setattr, layer, name, getattr(layer, name))
                setattr(layer, name, value)
        yield


@contextlib.contextmanager
def _with_os_errors() -> Iterator[None]:
    """TensorFlow reports a failed write in an error of its own, which ends in the system's words."""
    try:
        yield
    except tf.errors.OpError as error:
        for number in errno.errorcode:
            if f"; {os.strerror(number)}" in error.message:
                raise OSError(number, os.strerror(number)) from error
        raise


def _trace(model: keras.layers.Layer, inputs: Inputs, names: Collection[str], blunting: _Blunting) -> Traced:
    """Inference as a function of the inputs `names`. The model gets zeros for the others."""

    def serve(given: Tensors) -> Tensors:
        tensors = dict(given)
        for name in inputs.specs.keys() - given.keys():
            rows = tf.shape(next(iter(given.values())))[0]
            tensors[name] = tf.zeros([rows, *inputs.examples[name].shape[1:]], inputs.specs[name].dtype)
        x = inputs.packed(tensors)
        outputs = model.predict_step((x,)) if isinstance(model, keras.Model) else model(x, training=False)
        return {name: blunting.apply(_widened(y)) for name, y in named_outputs(model, outputs).items()}

    return Traced(serve, {name: spec for name, spec in inputs.specs.items() if name in names})


def _tolerance(model: keras.layers.Layer) -> float:
    """A GPU multiplies float32 with the precision of float16, and differently in each program."""
    half = any("16" in layer.compute_dtype for layer in all_layers(model))
    return 1e-2 if half or tf.config.list_logical_devices("GPU") else 1e-5


def _verify(loaded: Loaded, rows: Tensors, expected: Arrays, agrees: Callable[..., bool]) -> None:
    require_stock(loaded.graph)
    # TF Serving joins the requests of several callers, and cuts each output into their rows again.
    for count in (2, 3):
        for name, output in loaded.predict({n: tf.repeat(x[:1], count, 0) for n, x in rows.items()}).items():
            if np.shape(output)[:1] != (count,):
                raise ValueError(
                    f"The output {name!r} does not have one row for each example, so a server cannot batch "
                    "it. Keep the batch as its first axis. Nothing was published."
                )
    for _ in range(2):  # Under a global seed, a random layer's first draw is the same in every graph.
        for name, served in loaded.predict(rows).items():
            if not agrees(served, expected[name]):
                raise ValueError(
                    f"The export's {name} is not finite or differs from model.predict's, so nothing was "
                    "published. Check the model for NaN, and for layers that are random at inference."
                )


def _checked_on_cpu(path: Path, rows: Tensors) -> Loaded:
    loaded = Loaded(path)
    try:
        loaded.predict(rows)
    except tf.errors.OpError as error:
        raise ValueError(
            "The export does not run on a CPU, so nothing was published. Check the model for layers that "
            "need a GPU, such as those with data_format='channels_first'."
        ) from error
    return loaded


def _privacy(model: keras.layers.Layer) -> dict[str, Any]:
    """The model's own statement, or else its guard's. With several guards, a list of theirs."""
    holders = [layer for layer in all_layers(model) if hasattr(layer, "privacy_statement")]
    if model in holders:
        holders = [model]
    statements = [holder.privacy_statement().to_dict() for holder in holders]
    return {"privacy": statements[0] if len(statements) == 1 else statements} if statements else {}


def _describe(x: tf.Tensor | tf.TensorSpec) -> dict[str, Any]:
    return {"dtype": x.dtype.name, "shape": None if x.shape.rank is None else [None, *x.shape[1:]]}
