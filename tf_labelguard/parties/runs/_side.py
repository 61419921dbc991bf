"""What both sides do alike: read their rows, restore their half, and export and publish it."""

import contextlib
import dataclasses
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard import serving
from tf_labelguard._base import _publish
from tf_labelguard._base._errors import InputError
from tf_labelguard.evaluate._halves import Encoding, Front, Half
from tf_labelguard.parties.rows._reading import read_rows
from tf_labelguard.parties.rows._spool import Spool
from tf_labelguard.parties.runs._folder import ENCODER, RESULT, Runs, RunStore
from tf_labelguard.parties.runs._terms import Terms
from tf_labelguard.parties.wire._protocol import LEAST_ROWS
from tf_labelguard.split import ActiveParty, PassiveParty

MODEL, SHAREABLE = "model", "shareable"  # The exports' folders under `out`.
_EXAMPLE_ROWS = 8
_Tensors = Mapping[str, tf.Tensor]


@contextlib.contextmanager
def open_out(terms: Terms) -> Iterator[tuple[Runs, Spool]]:
    """Takes `out` for this process, and sorts the rows into it."""
    runs, columns = Runs(Path(terms.out)), terms.columns
    with runs.in_use():
        parent = runs.last_published() if terms.warm_start and not columns.is_conversion_log else None
        if parent and (fitted := parent.readable(ENCODER)):
            columns = dataclasses.replace(columns, categorical=Encoding.from_dict(fitted).categorical)
        with contextlib.closing(read_rows(terms.data, columns, runs.folder)) as spool:
            if not columns.is_conversion_log:  # Any log will do, or not listening would tell of it.
                if len(spool.ids) < LEAST_ROWS:
                    raise InputError(f"Give at least {LEAST_ROWS} rows. The data has {len(spool.ids)}.")
                terms.spec.require_usable(spool)
            yield runs, spool


class Run:
    """One side's files, result and exports of a run.

    An export takes raw columns, and carries its run. It is first staged in the run's folder, where no server
    looks, and published when every side has one.

    Attributes:
        result: Empty while the run trains. It gets "export" when the run is published.
    """

    def __init__(self, terms: Terms, spool: Spool, store: RunStore, run: str) -> None:
        self._out, self._spec, self._spool = Path(terms.out), terms.spec, spool
        self.store, self.id, self._staged = store, run, list[str]()
        self.result = store.document(RESULT) if store.has(RESULT) else {}

    @property
    def is_published(self) -> bool:
        return "export" in self.result

    @property
    def _lacks_export(self) -> bool:
        """Also if the version that it published has been removed."""
        is_there = self.is_published and (self._out / MODEL / Path(self.result["export"]).name).exists()
        return not (is_there or self._staged)

    def _stage(
        self, name: str, half: Half, outputs: Sequence[str], card: dict[str, Any] | None = None
    ) -> None:
        spec, front = self._spec, half.feed.front(half.names)
        cut = dict(zip(spec.cut.served_names, spec.cut, strict=True)) if spec.is_head else {}

        def serve(inputs: _Tensors) -> _Tensors:
            own = front.layer(inputs) if half.names else {}
            found = spec.predict(half, [inputs[served] for served in cut], own)
            return dict(zip(outputs, map(tf.sigmoid, found) if spec.is_head else found, strict=True))

        rows = self._spool.features(self._spool.ids.read(0, _EXAMPLE_ROWS))
        examples, declared = front.columns(rows) if half.names else {}, dict(front.declared)
        for (served, tensor), ones in zip(cut.items(), spec.cut.ones(_EXAMPLE_ROWS), strict=False):
            examples[served], declared[served] = ones, keras.KerasTensor(tensor.batch_shape, ones.dtype.name)
        model = _Served(serve, half, front._replace(declared=declared))
        shutil.rmtree(folder := self.store.folder / name, ignore_errors=True)
        serving.export(model, folder, examples, run=self.id, card=card)
        self._staged.append(name)

    def _publish_staged(self, figures: Mapping[str, Any]) -> None:
        """Makes each staged export the next version under `out`, and stores the result with their paths."""
        result = dict(figures)
        for name in self._staged:
            (staged,) = _publish.versions(self.store.folder / name).values()
            with _publish.draft(self._out / name) as draft:
                for part in list(staged.iterdir()):
                    shutil.move(part, draft)
                result["export" if name == MODEL else f"{name}_export"] = str(_publish.publish(draft))
            shutil.rmtree(staged.parent)
        self._save_result(result)
        self._staged = []

    def _save_result(self, result: Mapping[str, Any]) -> None:
        self.store.save_document(RESULT, result)
        self.result = self.store.document(RESULT)


class _Served(keras.Model):
    """Holds the half and its front as attributes, where the export looks for weights and tables."""

    def __init__(self, serve: Callable[[_Tensors], _Tensors], half: Half, front: Front) -> None:
        super().__init__(name="half", autocast=False)
        self._serve, self.model, self.front = serve, half.model, front.layer
        self.declared_inputs, self.built = lambda: front.declared, True

    def call(self, inputs: _Tensors) -> _Tensors:
        return self._serve(inputs)


def restore(party: ActiveParty | PassiveParty, state: Mapping[str, np.ndarray]) -> None:
    try:
        party.restore(state)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            "The stored weights are those of another model, optimizer, kind of guard or `shadow_inputs`. "
            f"Give the same as before, or leave out `warm_start`. ({error})"
        ) from error


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """TensorFlow puts a long trace around the error of a step."""
    try:
        yield
    except tf.errors.OpError as error:
        lines = (line.strip() for line in error.message.splitlines())
        cause = [line for line in lines if line and not re.match(r'\[\[|\[Op:|File "|\d+ (succ|deriv)', line)]
        raise InputError(f"The model failed on a batch: {cause[-1]:.500}") from error
