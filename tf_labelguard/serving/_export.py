"""Traces, verifies and publishes a model."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks, _publish
from tf_labelguard._base._compat import all_layers
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import write_json
from tf_labelguard.serving import _graph_check, _saved_model, _warm_up
from tf_labelguard.serving._loaded import Loaded
from tf_labelguard.serving._protocol import SIGNATURE, alias_names, check_run
from tf_labelguard.serving._seeds import SEED_INPUT, TEXT_SIGNATURE, parse_seeds
from tf_labelguard.serving._signature import Inputs, model_inputs, named_outputs

_CARD_FORMAT = 1
# What the layers that have such a setting are told while they are traced. Beside a GPU, Keras would trace an
# LSTM to an op that no CPU can run. A release would digest its weights at each request.
_SERVED_SETTINGS = {"use_cudnn": False, "weights_may_change": False}
Predict = Callable[[Mapping[str, Any]], dict[str, np.ndarray]]


@dataclass(frozen=True)
class _Blunting:
    """Serves less than a model's exact probabilities."""

    decimals: int | None
    label_only: bool

    def __post_init__(self) -> None:
        if self.decimals is not None and _checks.count("decimals", self.decimals, least=0) > 30:
            raise ValueError(f"decimals must be at most 30, but is {self.decimals}.")

    def __bool__(self) -> bool:
        return self.decimals is not None or self.label_only

    def _picks_a_class(self, scores: tf.Tensor | np.ndarray) -> bool:
        return self.label_only and len(scores.shape) == 2 and (scores.shape[1] or 1) > 1

    @property
    def _scale(self) -> float:
        return 1.0 if self.label_only else float(10 ** (self.decimals or 0))

    def apply(self, scores: tf.Tensor) -> tf.Tensor:
        if not self:
            return scores
        if self._picks_a_class(scores):
            return tf.one_hot(tf.argmax(scores, 1), scores.shape[1])
        return tf.round(scores * self._scale) / self._scale

    def agrees(self, served: np.ndarray, exact: np.ndarray, tolerance: float) -> bool:
        """Whether `served` is what `apply` gives for some scores within `tolerance` of `exact`."""
        if self._picks_a_class(exact):
            return bool(np.all((served * exact).sum(1) >= exact.max(1) - tolerance))
        rounding = 0.5 / self._scale if self else 0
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
    blunting, inputs = _Blunting(decimals, label_only), model_inputs(model, examples)
    with _as_served(model):
        expected = _predicted(model, inputs)
        if blunting and not all(
            x.dtype == np.float32 and np.all((x >= 0) & (x <= 1)) for x in expected.values()
        ):
            raise ValueError(
                "decimals and label_only need probabilities. End the model in a sigmoid or softmax."
            )
        serve = _trace(model, inputs, inputs.specs, blunting)
        used = _graph_check.read_inputs(serve) or set(inputs.specs) - set(inputs.not_given)
        specs = {name: spec for name, spec in inputs.specs.items() if name in used}
        if len(specs) < len(inputs.specs):
            serve = _trace(model, inputs, specs, blunting)
    if lacking := [name for name in inputs.not_given if name in specs]:
        raise ValueError(f"examples has no rows for the inputs {lacking}. Add them.")
    graph = serve.graph.as_graph_def()
    _graph_check.require_stock(graph)
    unread = [name for name in inputs.specs if name not in specs]
    rows = {name: tf.cast(inputs.examples[name], spec.dtype) for name, spec in specs.items()}
    about = {
        "format": _CARD_FORMAT,
        "inputs": {name: _describe(spec) for name, spec in specs.items()},
        "outputs": {name: _describe(serve.structured_outputs[name]) for name in expected},
        "unread_inputs": unread,
        "host_ops": _graph_check.host_ops(graph),
        "decimals": decimals,
        "label_only": label_only,
        **({} if run is None else {"run": run}),
        "versions": {"tensorflow": tf.__version__, "tf_labelguard": metadata.version("tf_labelguard")},
    }
    signatures = {SIGNATURE: serve, **_with_text_seeds(serve, specs)}
    with _publish.draft(Path(folder)) as path:
        _saved_model.save(model, signatures, path, _saved_model.node_names(specs), alias_names(run, unread))
        (extra := path / "assets.extra").mkdir()
        loaded = Loaded(path)
        _graph_check.require_stock(loaded.meta_graph.graph_def)
        _require_a_row_each(loaded, rows)
        for _ in range(2):  # Under a global seed, a random layer's first draw is the same in every graph.
            _verify(loaded.predict(rows), expected, blunting, _tolerance(model))
        with tf.device("CPU"):
            on_cpu = _checked_on_cpu(path, rows) if tf.config.list_logical_devices("GPU") else loaded
            _warm_up.write(path, rows, on_cpu.run)
        facts = card(loaded.predict) if callable(card) else card
        write_json(extra / "model_card.json", {**_privacy(model), **(facts or {}), **about})
        return _publish.publish(path)


def require_local(folder: str | os.PathLike[str]) -> None:
    if re.match(r"\w+://", str(folder)):
        raise InputError(
            f"{folder} is a URL, where a version cannot appear in one step. Export to a local folder, and "
            "copy the version from there."
        )


def _widened(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(x, tf.float32) if x.dtype.is_floating else x


def _predicted(model: keras.layers.Layer, inputs: Inputs) -> dict[str, np.ndarray]:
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


def _concrete(function: Callable[..., Any], specs: Mapping[str, tf.TensorSpec]) -> Any:
    nodes = _saved_model.node_names(specs)
    named = {name: tf.TensorSpec.from_spec(spec, nodes[name]) for name, spec in specs.items()}
    return tf.function(function, autograph=False).get_concrete_function(named)


def _trace(model: keras.layers.Layer, inputs: Inputs, names: Collection[str], blunting: _Blunting) -> Any:
    """Inference as a function of the inputs `names`. The model gets zeros for the others."""

    def serve(given: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        tensors = dict(given)
        for name in inputs.specs.keys() - given.keys():
            rows = tf.shape(next(iter(given.values())))[0]
            tensors[name] = tf.zeros([rows, *inputs.examples[name].shape[1:]], inputs.specs[name].dtype)
        x = inputs.packed(tensors)
        outputs = model.predict_step((x,)) if isinstance(model, keras.Model) else model(x, training=False)
        return {name: blunting.apply(_widened(y)) for name, y in named_outputs(model, outputs).items()}

    return _concrete(serve, {name: inputs.specs[name] for name in names})


def _with_text_seeds(serve: Any, specs: Mapping[str, tf.TensorSpec]) -> dict[str, Any]:
    """A second signature for an extractor, since JavaScript rounds a JSON number to 53 bits."""
    if specs.get(SEED_INPUT) != tf.TensorSpec([None, 2], tf.int64):
        return {}

    def from_text(given: Mapping[str, tf.Tensor]) -> Any:
        return serve({**given, SEED_INPUT: parse_seeds(given[SEED_INPUT])})

    return {TEXT_SIGNATURE: _concrete(from_text, {**specs, SEED_INPUT: tf.TensorSpec([None], tf.string)})}


def _tolerance(model: keras.layers.Layer) -> float:
    """A GPU multiplies float32 with the precision of float16, and differently in each program."""
    half = any("16" in layer.compute_dtype for layer in all_layers(model))
    return 1e-2 if half or tf.config.list_logical_devices("GPU") else 1e-5


def _require_a_row_each(loaded: Loaded, rows: Mapping[str, tf.Tensor]) -> None:
    """TF Serving joins the requests of several callers, and cuts each output into their rows again."""
    for count in (2, 3):
        for name, output in loaded.predict({n: tf.repeat(x[:1], count, 0) for n, x in rows.items()}).items():
            if np.shape(output)[:1] != (count,):
                raise ValueError(
                    f"The output {name!r} does not have one row for each example, so a server cannot batch "
                    "it. Keep the batch as its first axis. Nothing was published."
                )


def _verify(
    served: Mapping[str, np.ndarray],
    expected: Mapping[str, np.ndarray],
    blunting: _Blunting,
    tolerance: float,
) -> None:
    for name, exact in expected.items():
        if served[name].shape == exact.shape and exact.dtype == np.float32:
            agrees = blunting.agrees(served[name], exact, tolerance)
        else:
            agrees = np.array_equal(served[name], exact)
        if not agrees:
            raise ValueError(
                f"The export's {name} is not finite or differs from model.predict's, so nothing was "
                "published. Check the model for NaN, and for layers that are random at inference."
            )


def _checked_on_cpu(path: Path, rows: Mapping[str, tf.Tensor]) -> Loaded:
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
