"""Publishes a half for serving. It takes raw columns, and carries its run."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from tf_labelguard import serving
from tf_labelguard.parties._cut import CutSpec
from tf_labelguard.parties._halves import EXAMPLE_ROWS, Front, Half, in_structure
from tf_labelguard.parties._spool import Spool

_Tensors = Mapping[str, tf.Tensor]


class _Served(keras.Model):
    """Holds the half and its front as attributes, where the export looks for weights and tables."""

    def __init__(self, run: Callable[[_Tensors], _Tensors], half: Half, front: Front) -> None:
        super().__init__(name="half", autocast=False)
        self._run, self.model, self.front = run, half.model, front.layer
        self.declared_inputs, self.built = lambda: front.declared, True

    def call(self, inputs: _Tensors) -> _Tensors:
        return self._run(inputs)


def export_partner(half: Half, cut: CutSpec, spool: Spool, folder: Path, run: str) -> Path:
    front = half.front(half.names)

    def embed(columns: _Tensors) -> _Tensors:
        outputs = half.model(in_structure(half.model, half.names, front.layer(columns)), training=False)
        return dict(zip(cut.served_names, keras.tree.flatten(outputs), strict=True))

    examples = front.columns(spool.first_rows(EXAMPLE_ROWS))
    return serving.export(_Served(embed, half, front), folder, examples, run=run)


def export_head(
    half: Half, cut: CutSpec, spool: Spool, folder: Path, run: str, card: Mapping[str, Any]
) -> Path:
    front = half.front(half.names)

    def score(inputs: _Tensors) -> _Tensors:
        own = front.layer(inputs) if half.names else {}
        argument = half.arrange(
            [inputs[name] for name in cut.served_names], [own[name] for name in half.names]
        )
        return {"probability": tf.sigmoid(tf.cast(half.model(argument, training=False), tf.float32))}

    examples = front.columns(spool.first_rows(EXAMPLE_ROWS)) if half.names else {}
    examples |= zip(cut.served_names, cut.ones(EXAMPLE_ROWS), strict=True)
    declared = {
        name: keras.KerasTensor((None, *tensor.shape), "bool" if tensor.is_mask else "float32")
        for name, tensor in zip(cut.served_names, cut.tensors, strict=True)
    }
    served = _Served(score, half, front._replace(declared={**declared, **front.declared}))
    return serving.export(served, folder, examples, run=run, card=card)
