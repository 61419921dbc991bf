"""The active side of `labelguard party`."""

import contextlib
import hashlib
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tf_labelguard import LabelDP, LeakageMonitor, guards, serving
from tf_labelguard._errors import InputError
from tf_labelguard._tls import Tls
from tf_labelguard.evaluate.internal import Comparison, Run, Settings, Trial, Utility
from tf_labelguard.guards import GuardSpec
from tf_labelguard.parties import _protocol
from tf_labelguard.parties._active import ActiveParty
from tf_labelguard.parties._answerer import Answerer
from tf_labelguard.parties._listener import Listener
from tf_labelguard.parties._rows import Rows
from tf_labelguard.parties._schedule import Schedule
from tf_labelguard.parties._store import Store
from tf_labelguard.reference import Recipe, build_head

_WIDTH = Recipe.width + 1


@dataclass(frozen=True)
class Terms:
    guard: GuardSpec
    epochs: int
    batch_size: int
    checkpoint_every: int
    seed: int | None


class ActiveRun:
    """Resumes the run that `out` holds for this data and these terms, or starts one."""

    def __init__(self, rows: Rows, labels: np.ndarray, terms: Terms, out: Path, source: str) -> None:
        self._rows, self._labels, self._terms, self._out = rows, labels[rows.order], terms, out
        self._source = source
        settings = terms.guard.name, terms.guard.strength, terms.epochs, terms.batch_size, terms.seed
        self.store = Store(out / "state" / rows.fingerprint(settings))  # Errors show this name: no labels.
        self._bind_labels()
        self.plan = self._plan()
        self.schedule = Schedule(self.plan, len(labels))
        if len(np.unique(self._labels[self.schedule.test])) < 2:
            raise InputError(
                "The test rows do not hold both classes, so no AUC can be measured. Use more rows."
            )
        self.party = self._party()
        self.answerer = Answerer(self.party, self.plan, rows, self._labels, self.store, self._on_tested)

    def _bind_labels(self) -> None:
        """The labels may change until the first step is answered."""
        digest = hashlib.sha256(self._labels.astype(np.uint8).tobytes()).hexdigest()
        if (self.store.document("labels.json") or {}).get("digest") == digest:
            return
        if self.store.checkpoint()[0] or self.store.recorded(0):
            self.store.close()
            raise InputError(
                f"The labels differ from those of the run in {self.store.folder}. Resume with the earlier "
                "file and --positive, or start a new run with another --out, which reveals more."
            )
        self.store.save_document("labels.json", {"digest": digest})

    def _plan(self) -> Any:
        terms = self._terms
        if (run := self.store.document("run.json")) is None:
            order = secrets.token_hex(16) if terms.seed is None else f"{terms.seed:032x}"
            run = {
                "run": secrets.token_hex(8),
                "order_seed": order,
                "checkpoint_every": terms.checkpoint_every,
            }
            self.store.save_document("run.json", run)
        return _protocol.Plan(
            protocol=_protocol.VERSION,
            run=run["run"],
            order_seed=bytes.fromhex(run["order_seed"]),
            epochs=terms.epochs,
            batch_size=terms.batch_size,
            width=_WIDTH,
            checkpoint_every=run["checkpoint_every"],
        )

    def _party(self) -> ActiveParty:
        seed, spec = self._terms.seed, self._terms.guard
        keras.utils.set_random_seed(secrets.randbits(31) if seed is None else seed)
        head = build_head(self._rows.encode(self.schedule.train), Recipe())
        secret = {"key_file": self.store.folder / "labels.key"} if seed is None else {"seed": seed}
        guard = guards.make(spec, {"ledger_ids": 0, **secret}, **({"head": head} if spec.has_proof else {}))
        self._monitor = LeakageMonitor(every=20, window=200_000)
        options = {"optimizer": keras.optimizers.Adam(Recipe.learning_rate), "monitor": self._monitor}
        if isinstance(guard, LabelDP):
            return ActiveParty(guard, **options)
        return ActiveParty(head, guard=guard, unguarded=spec.name == "none", **options)

    def _on_tested(self, logits: np.ndarray) -> None:
        terms, labels = self._terms, self._labels
        utility = Utility.of(terms.guard, logits[:, 0], labels[self.schedule.test], None, terms.epochs)
        report = self._monitor.flush()
        trial = Trial(terms.seed or 0, utility, report.leaks if report else {}, {}, [], {})
        settings = Settings(terms.epochs, terms.batch_size, () if terms.seed is None else (terms.seed,))
        counts, runs = (len(labels), int(labels.sum(dtype=int))), [Run(terms.guard, [trial])]
        result = Comparison(self._source, False, *counts, [], self._rows.features, settings, runs)
        self.store.save_document("result.json", result.document())

    def serve(
        self, address: str, tls: Tls | None, timeout: float, on_listen: Callable[[int], None], on_step: Any
    ) -> dict[str, Any]:
        listener = Listener(self.answerer, address, tls, 4 * _WIDTH * self._terms.batch_size)
        with contextlib.closing(self.store):
            with contextlib.closing(listener):
                on_listen(listener.port)
                listener.wait(timeout, lambda step: on_step(step, self.schedule.steps))
            model, examples = self._rows.servable(self.party.head, _WIDTH)
            export = serving.export(model, self._out / "model", examples)
            return {**(self.store.document("result.json") or {}), "export": str(export)}
