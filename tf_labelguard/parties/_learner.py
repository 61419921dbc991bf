"""The label holder's head and guard, as a run over the network drives them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import keras
import numpy as np
import pyarrow as pa

from tf_labelguard import guards
from tf_labelguard.attacks import Leak
from tf_labelguard.monitor import LeakageMonitor
from tf_labelguard.parties._batches import ModelBatch
from tf_labelguard.parties._cut import CutSpec
from tf_labelguard.parties._halves import Half, flat_argument
from tf_labelguard.parties._setup import same_model
from tf_labelguard.privacy import PrivacyStatement
from tf_labelguard.split import SplitModel, _party_state
from tf_labelguard.split._active_party import ActiveParty
from tf_labelguard.split._tracing import compiled
from tf_labelguard.tabular import InputSpec
from tf_labelguard.tabular._inputs import arrow_inputs

_LOOKS = "/looks"  # No Keras input can have this name.


@dataclass(frozen=True, kw_only=True)
class Terms:
    """What the active party asks of a run. `guard` is a `GuardSpec`, or the `SplitModel` that holds one."""

    guard: Any
    optimizer: Any
    epochs: int
    batch_size: int
    checkpoint_every: int
    seed: int | None
    match: str
    warm_start: bool
    run_name: str
    looks: str | None
    revision: int
    groups: Sequence[str]  # Those that the partner must name, if the user says.
    source: str
    watched_rows: ClassVar[int] = 200_000

    @functools.cached_property
    def _example(self) -> Any:
        """The guard, or one like it."""
        return self.guard.guard if isinstance(self.guard, SplitModel) else guards.make(self.guard)

    @property
    def has_proof(self) -> bool:
        return bool(self._example.has_proof)

    @property
    def needs_groups(self) -> bool:
        if isinstance(self.guard, SplitModel):
            return hasattr(self._example, "first_label_stands")
        return bool(self.guard.needs_groups)

    @property
    def is_guarded(self) -> bool:
        return bool(self._example.enabled)

    @property
    def guard_name(self) -> str:
        if isinstance(self.guard, SplitModel):
            return str(self._example.privacy_statement().mechanism)
        return str(self.guard.text)

    @property
    def own_key_file(self) -> Path | None:
        """The key that the user gave a `SplitModel`, which stands in for the one under `out`."""
        path = getattr(self._example, "key_file", None)
        return None if path is None else Path(path)

    @property
    def account_dir(self) -> str | None:
        return getattr(self._example, "account_dir", None)

    @property
    def identity(self) -> tuple[Any, ...]:
        """Runs that differ in this are different runs."""
        is_named = isinstance(self.guard, guards.GuardSpec)
        guard = (self.guard.name, self.guard.strength) if is_named else self.guard_name
        rows = (self.match, self.looks, self.revision) if self.revision else (self.match, self.looks)
        return guard, self.epochs, self.batch_size, self.seed, *rows, self.warm_start, self.run_name


class HeldOutLogits(NamedTuple):
    """Of test rows. `shareable_logits` is empty if the guard has no such head."""

    labels: np.ndarray
    logits: np.ndarray
    shareable_logits: np.ndarray


class Learner:
    """With `is_released`, the party is built as release 0.1.0 built it.

    Attributes:
        shareable: The head that the partner may keep, if there is one.
    """

    def __init__(self, half: Half, cut: CutSpec, terms: Terms, key_file: Path, *, is_released: bool) -> None:
        self.half, self._looks = half, terms.looks
        self._monitor = LeakageMonitor(every=20, window=terms.watched_rows)
        options: dict[str, Any] = {"optimizer": terms.optimizer, "unguarded": True}
        secret: dict[str, Any] = {"key_file": key_file} if terms.seed is None else {"seed": terms.seed}
        if isinstance(terms.guard, SplitModel):
            if terms.has_proof:
                terms.guard.guard.key_file = key_file
            if terms.needs_groups:
                terms.guard.guard.first_label_stands = True
            self._party = ActiveParty(terms.guard, **options)
        elif is_released and terms.has_proof:
            self._party = ActiveParty(
                guards.make(terms.guard, secret, head=half.model, ledger_ids=0), **options
            )
        else:
            layout: dict[str, Any] = {"cut_tensors": len(cut.tensors), "shadow_inputs": half.shadow_inputs}
            guard = guards.make(
                terms.guard, {**secret, "first_label_stands": True, "revision": terms.revision}
            )
            self._party = ActiveParty(half.model, guard=guard, **layout, **options)
        self._monitor.attach(self._party.guard)
        self._is_watched = True
        self.shareable: Half | None = None
        if (shadow := self._party.shareable_head) is not None and not is_released:
            self.shareable = dataclasses.replace(
                half, model=shadow, names=half.shadow_inputs, arrange=flat_argument
            )
            self._run_shareable = compiled(lambda *parts: shadow(flat_argument(*parts), training=False))

    def encode(self, rows: pa.RecordBatch) -> dict[str, np.ndarray]:
        inputs = self.half.encode(rows) if self.half.names else {}
        if self._looks:
            inputs[_LOOKS] = arrow_inputs(rows, {self._looks: InputSpec("int64")})[self._looks]
        return inputs

    def count(self, rows: Callable[[], Iterable[ModelBatch]]) -> None:
        """Shows all training rows to a guard that pools labels. It reuses what it has released of them."""
        self._party.prepare(
            lambda: ((each.labels[:, None], {"ids": each.draw_ids, "groups": each.groups}) for each in rows())
        )

    def learn(self, cut: Sequence[np.ndarray], batch: ModelBatch) -> list[np.ndarray | None]:
        """The guarded gradient of each tensor, and None for a mask."""
        self.watch()
        self._is_watched = False
        gradients = self._party.train_step(
            self.half.cut_in_structure(cut),
            batch.labels[:, None],
            features=[batch.inputs[name] for name in self.half.names],
            ids=batch.draw_ids,
            looks=batch.inputs.get(_LOOKS),
            groups=batch.groups,
        )
        return list(keras.tree.flatten(gradients))

    def watch(self) -> None:
        """Lets the monitor see the last step. Its attacks can run while the partner works."""
        if not self._is_watched:
            self._is_watched = True
            self._monitor.step()

    def score(self, cut: Sequence[np.ndarray], batch: ModelBatch) -> HeldOutLogits:
        features = [batch.inputs[name] for name in self.half.names]
        logits = self._party.predict(self.half.cut_in_structure(cut), features=features)
        shared = ()
        if self.shareable:
            shared = self._run_shareable(list(cut), [batch.inputs[name] for name in self.shareable.names])
        return HeldOutLogits(
            batch.labels, *(np.ravel(np.asarray(each, np.float32)) for each in (logits, shared))
        )

    def state(self) -> dict[str, np.ndarray]:
        return self._party.state()

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        with same_model():
            self._party.restore(state)

    def restore_head(self, state: Mapping[str, np.ndarray]) -> None:
        """The served head alone, whose variables come first in a state."""
        variables = self.half.model.variables
        with same_model():
            _party_state.write(variables, _party_state.values_of(state)[: len(variables)])

    def privacy_statement(self) -> PrivacyStatement:
        """It names our columns, where the guard knows only the inputs that they became."""
        statement = self._party.privacy_statement()
        theirs = [name for name in statement.inputs if name not in self.half.names]
        ours = self.half.front([name for name in statement.inputs if name in self.half.names]).names
        return dataclasses.replace(statement, inputs=(*(theirs or ["the partner's features"]), *ours))

    def leaks(self) -> Mapping[str, Leak]:
        """What the monitor found on the last rows that this process trained on."""
        self.watch()
        report = self._monitor.flush()
        self._monitor.detach()
        return report.leaks if report else {}
