"""Exports a half for serving. It takes raw columns, and carries its run.

An export is first staged in its run's folder, where no server looks, and published when every side has one.
"""

import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard import serving
from tf_labelguard._base import _publish
from tf_labelguard.evaluate._halves import Front, Half
from tf_labelguard.parties.rows._spool import Spool
from tf_labelguard.parties.runs._folder import RunStore
from tf_labelguard.parties.runs._halves import HalfSpec

MODEL, SHAREABLE = "model", "shareable"
_EXAMPLE_ROWS = 8
_Tensors = Mapping[str, tf.Tensor]


class _Served(keras.Model):
    """Holds the half and its front as attributes, where the export looks for weights and tables."""

    def __init__(self, run: Callable[[_Tensors], _Tensors], half: Half, front: Front) -> None:
        super().__init__(name="half", autocast=False)
        self._run, self.model, self.front = run, half.model, front.layer
        self.declared_inputs, self.built = lambda: front.declared, True

    def call(self, inputs: _Tensors) -> _Tensors:
        return self._run(inputs)


class Exports:
    """One run's exports on one side. Each has the name of its folder under `out`."""

    def __init__(self, out: Path, store: RunStore, run: str, spool: Spool) -> None:
        self._out, self._store, self._run, self._spool = out, store, run, spool

    def is_published(self, result: Mapping[str, Any]) -> bool:
        return "export" in result and (self._out / MODEL / Path(result["export"]).name).exists()

    def stage_partner(self, spec: HalfSpec, half: Half, outputs: Sequence[str]) -> None:
        front = half.feed.front(half.names)

        def embed(columns: _Tensors) -> _Tensors:
            cut = half.model(spec.argument(half, [], front.layer(columns)), training=False)
            return dict(zip(outputs, keras.tree.flatten(cut), strict=True))

        self._stage(MODEL, _Served(embed, half, front), front.columns(self._spool.first_rows(_EXAMPLE_ROWS)))

    def stage_head(
        self, name: str, spec: HalfSpec, half: Half, outputs: Sequence[str], card: Mapping[str, Any]
    ) -> None:
        front, cut = half.feed.front(half.names), spec.cut

        def score(inputs: _Tensors) -> _Tensors:
            own = front.layer(inputs) if half.names else {}
            logits = half.model(
                spec.argument(half, [inputs[each] for each in cut.served_names], own), training=False
            )
            probabilities = (tf.sigmoid(tf.cast(each, tf.float32)) for each in keras.tree.flatten(logits))
            return dict(zip(outputs, probabilities, strict=True))

        examples = front.columns(self._spool.first_rows(_EXAMPLE_ROWS)) if half.names else {}
        examples |= zip(cut.served_names, cut.ones(_EXAMPLE_ROWS), strict=True)
        declared = {
            served: keras.KerasTensor((None, *tensor.shape), "bool" if tensor.is_mask else "float32")
            for served, tensor in zip(cut.served_names, cut.tensors, strict=True)
        }
        front = front._replace(declared={**declared, **front.declared})
        self._stage(name, _Served(score, half, front), examples, card)

    def _stage(
        self,
        name: str,
        model: keras.Model,
        examples: Mapping[str, Any],
        card: Mapping[str, Any] | None = None,
    ) -> None:
        shutil.rmtree(folder := self._store.folder / name, ignore_errors=True)
        serving.export(model, folder, examples, run=self._run, card=card)

    def publish(self, name: str) -> str:
        """Makes what is staged the next version under `out`, and returns its path."""
        (staged,) = _publish.versions(self._store.folder / name).values()
        with _publish.draft(self._out / name) as draft:
            for part in list(staged.iterdir()):
                shutil.move(part, draft)
            published = _publish.publish(draft)
        shutil.rmtree(staged.parent)
        return str(published)
