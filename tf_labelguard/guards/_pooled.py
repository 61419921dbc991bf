"""The guard whose shadow learns from noisy counts of groups."""

import os
import secrets
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks, _compat
from tf_labelguard._base._saving import register
from tf_labelguard.guards import _shadow
from tf_labelguard.guards._guard import FitWatch
from tf_labelguard.guards._shadow_guard import ShadowGuard
from tf_labelguard.guards._step_parts import Boundary, Target
from tf_labelguard.ops._inputs import as_tensor, per_row
from tf_labelguard.pooling import Pool, SoftLabeller
from tf_labelguard.privacy._account import Account, Cost
from tf_labelguard.privacy._accountant import read, write
from tf_labelguard.privacy._keyring import Keyring
from tf_labelguard.privacy._pooled import open_pool
from tf_labelguard.privacy._randomizer import fingerprint
from tf_labelguard.privacy._statement import PrivacyStatement
from tf_labelguard.privacy._tasks import LabelTask

_SETTINGS = ("sum_kl", "key_file", "account_dir", "max_epsilon", "revision", "first_label_stands")
_NO_GROUPS = "Pooled labels need groups=, the partner's columns to count by, such as its user and its ad."
_NO_KEY_FILE = "Without key_file, only this model's own releases are counted, and not those of other runs."
_WITH_KEY_FILE = "Each example keeps any ID, and every run that uses the key also uses its account folder."
_GROUPS_ARE_THEIRS = "The groups are the partner's own, and the gradient does not hide them."
_SEVERAL_MACHINES = (tf.distribute.MultiWorkerMirroredStrategy, tf.distribute.ParameterServerStrategy)


@dataclass(eq=False)
class _PoolState:
    keyring: Keyring
    account: Account = field(default_factory=Account)
    account_number: int = field(default_factory=lambda: secrets.randbits(62))
    pool: Pool | None = None
    labeller: SoftLabeller | None = None


@register
class PooledLabels(ShadowGuard):
    """Makes all that the partner receives follow from noisy counts of positives in its groups of rows.

    The served head learns from true labels. A shadow head learns from soft labels that are fitted to the
    counts, and gives the partner's gradient. All training rows are counted before the first step, by `fit`
    or `prepare`, and epochs are free. It works only in `lg.protect` or `lg.SplitModel`, with `groups=`.

    Args:
        sum_kl: The leak of one release. No attack passes AUC 0.731 at 0.758, or 0.60 at 0.128.
        key_file, account_dir: As for `LabelDP`. Releases are kept in the key's account, and reused.
        max_epsilon: A release that would take the account's epsilon, at its delta, above this is refused.
        revision: Another number counts the same rows again, and spends `sum_kl` again.
        first_label_stands: With IDs, ignore a changed label. Otherwise all rows are released anew.
        **kwargs: As for `Guard`.

    Example:
        ad = keras.Input([], dtype="int64", name="ad")
        model = keras.Model(ad, keras.layers.Dense(1)(keras.layers.Embedding(10, 4, name="tower")(ad)))
        guard = lg.PooledLabels(sum_kl=0.758, key_file="labels.key")
        model = lg.protect(model, cut="tower", guard=guard, groups="ad", ids="id")
    """

    def __init__(
        self,
        sum_kl: float = 0.758,
        *,
        key_file: str | os.PathLike[str] | None = None,
        account_dir: str | os.PathLike[str] | None = None,
        max_epsilon: float | None = None,
        revision: int = 0,
        first_label_stands: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "dtype": "float32"})
        self.sum_kl = _checks.number("sum_kl", sum_kl)
        self.max_epsilon = None if max_epsilon is None else _checks.number("max_epsilon", max_epsilon)
        self.revision = _checks.count("revision", revision, least=0)
        self.first_label_stands = bool(first_label_stands)
        self._unsaved = _PoolState(Keyring(key_file, account_dir, self._runtime.seed))
        # A checkpoint carries the total, and which account it stands in, to another process.
        options = {"shape": [], "initializer": "zeros", "trainable": False, "autocast": False}
        self.total = self.add_weight(name="total", dtype="float64", **options)
        self.account_number = self.add_weight(name="account_number", dtype="int64", **options)

    @property
    def key_file(self) -> Any:
        return self._unsaved.keyring.key_file

    @key_file.setter
    def key_file(self, path: str | os.PathLike[str] | None) -> None:
        self._unsaved.keyring.key_file = None if path is None else os.path.abspath(path)

    @property
    def account_dir(self) -> str | None:
        return self._unsaved.keyring.account_dir

    @property
    def spent_epsilon(self) -> float:
        """The total so far for the most exposed example, at the statement's delta."""
        return self._settle().stated_epsilon

    def connect(self, boundary: Boundary) -> None:
        if self.enabled and boundary.row_names and "groups" not in boundary.row_names:
            raise ValueError(_NO_GROUPS)
        if self.enabled and isinstance(tf.distribute.get_strategy(), _SEVERAL_MACHINES):
            raise ValueError(
                "Each worker would release the counts with noise of its own. Train on one machine, or make "
                "soft labels once with lg.pool_labels."
            )
        if self.enabled and "ids" in boundary.row_names and not self._unsaved.keyring.lasts:
            warnings.warn(
                "Without key_file= the releases end with this process, so each run spends sumKL again and "
                "does not count the others. Name a key_file.",
                stacklevel=2,
            )
        super().connect(boundary)

    def check_targets(self, targets: Sequence[Target]) -> None:
        tasks = [output.task for output in self._guarded(targets)] if self.enabled else []
        if len(tasks) > 1 or any((task.columns, task.classes) != (1, 2) for task in tasks):
            raise ValueError(
                "Pooled labels protect one binary label. Name the other outputs in public=, or use label DP."
            )

    def prepare(self, batches: Callable[[], Iterable[tuple[Sequence[Target], Mapping[str, Any]]]]) -> None:
        if not self.enabled:
            return
        state, seed = self._unsaved, self._runtime.seed
        state.labeller = None  # If this fails, no step may go on with the labels of other rows.
        self._settle(may_create_key=True)
        has_trained = bool(read(self.total))
        state.pool = state.pool or open_pool(state.account, self.max_epsilon)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "seed=")  # The guard has said so already.
            labeller = state.pool.soft_labeller(
                (self._to_count(*batch) for batch in batches()),
                sum_kl=self.sum_kl,
                revision=self.revision,
                first_label_stands=self.first_label_stands,
                seed=seed,
            )
        for assumption in labeller.assumptions:
            state.account.note(assumption)
        if not has_trained:
            _shadow.clear_priors(self.shadow)
        state.labeller = labeller
        self._settle()

    def _to_count(self, targets: Sequence[Target], row_names: Mapping[str, Any]) -> tuple[Any, Any, Any]:
        self.check_targets(targets)
        (labels,), _ = self._true_classes(targets)
        ids = row_names.get("ids")
        groups = _columns(*(np.asarray(part) for part in _group_tensors(row_names)))
        return groups, np.asarray(labels), None if ids is None else np.asarray(ids)

    def admit(self, targets: Sequence[Target], row_names: Mapping[str, Any]) -> Any:
        if not self.enabled:
            return ()
        groups = _group_tensors(row_names)
        self._labeller()
        if _compat.under_xla():
            raise ValueError(
                "Pooled labels are looked up on the host. Let compile(jit_compile=True) compile the step, "
                "not a function of your own."
            )
        (labels,), valid = self._true_classes(targets)
        self._count_positives(self._guarded(targets)[0].task, labels)
        soft = tf.numpy_function(lambda *parts: self._labeller()(_columns(*parts)), groups, tf.float32)
        return [per_row(soft, labels, "Each group must have one value for each row.")], valid

    def _labeller(self) -> SoftLabeller:
        if self._unsaved.labeller is None:
            raise ValueError(
                "Pooled labels count all training rows before the first step. Use fit, or call prepare first."
            )
        return self._unsaved.labeller

    def _settle(self, *, may_create_key: bool = False) -> Cost:
        """Adds to the account what loaded weights spent elsewhere, and returns its total."""
        state = self._unsaved
        if self.key_file is not None and (may_create_key or os.path.exists(self.key_file)):
            secret = state.keyring.secret()
            if (account := state.keyring.account(secret)) not in (None, state.account):
                state.account, state.account_number, state.pool = account, fingerprint(secret), None
        held, number = float(read(self.total)), int(read(self.account_number))
        if held and number != state.account_number:
            state.account.pay(f"carried over from the account {number:x}", Cost(sum_kl=held))
        elif (lost := held - state.account.total().sum_kl) > 1e-9 * held:
            state.account.pay(f"carried over from saved weights at {held!r}", Cost(sum_kl=lost))
        total = state.account.total()
        if held or state.labeller is not None:
            write(self.total, total.sum_kl)
            write(self.account_number, state.account_number)
        return total

    def watch_fit(self, *, may_repeat: bool, backup_dir: str | None) -> FitWatch:
        if not self.enabled:
            return FitWatch(self)
        if may_repeat and "ids" not in getattr(self._runtime.boundary, "row_names", ()):
            warnings.warn(
                "If this data set holds an example twice, its label is counted twice and the stated leak is "
                "too low. Pass ids=, and repeats cost nothing.",
                RuntimeWarning,
                stacklevel=2,
            )
        return _PooledWatch(self)

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        if self._unsaved.labeller is not None:
            self._settle()

    def restore_running_state(self, state: Mapping[str, np.ndarray]) -> None:
        super().restore_running_state(state)
        self._settle()

    def remedy(self, attack: str) -> str:
        return "Lower sum_kl." if self.enabled else super().remedy(attack)

    def privacy_statement(self, *, positive_rate: float | None = None) -> PrivacyStatement:
        statement = super().privacy_statement(positive_rate=positive_rate)
        if not self.enabled:
            return statement
        statement = statement.with_cost(self._settle())
        assumptions = [_GROUPS_ARE_THEIRS, *self._unsaved.account.notes()]
        assumptions.append(_NO_KEY_FILE if self.key_file is None else _WITH_KEY_FILE)
        return replace(statement, assumptions=(*statement.assumptions, *assumptions))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in _SETTINGS}}

    def call(self, inputs: Any) -> Any:
        raise ValueError('PooledLabels is no bare layer. Use lg.protect(guard="pooled", groups=...).')

    def _describe(self) -> str:
        return f"pooled labels: Gaussian noise on group counts, of sumKL {self.sum_kl:g} for each release"

    @property
    def _sum_kl(self) -> float:
        return self.sum_kl

    def _as_shares(self, task: LabelTask, private: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        positive = tf.reshape(tf.cast(private, dtype), [-1, 1, 1])
        return tf.concat([1 - positive, positive], 2)

    def _row_losses(
        self, task: LabelTask, probabilities: tf.Tensor, private: tf.Tensor, tasks: int
    ) -> tf.Tensor:
        shares = self._as_shares(task, private, probabilities.dtype)
        return -tf.reduce_sum(shares * tf.math.log(probabilities + 1e-30), 2)


class _PooledWatch(FitWatch):
    _guard: PooledLabels

    def begin_pass(self) -> None:
        self._guard._settle()  # A backup may have been restored since the rows were counted.

    def end_epoch(self) -> dict[str, float]:
        return {**super().end_epoch(), "epsilon": self._guard.spent_epsilon}


def _group_tensors(row_names: Mapping[str, Any]) -> list[tf.Tensor]:
    """Floats become float32, as `fit` makes them, so that counting and training see the same tokens."""
    if row_names.get("groups") is None:
        raise ValueError(_NO_GROUPS)
    if row_names.get("looks") is not None:
        raise ValueError("looks= is for label DP. To count the same rows again, raise revision=.")
    tensors = [as_tensor("groups", part) for part in tf.nest.flatten(row_names["groups"])]
    return [tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor for tensor in tensors]


def _columns(*parts: np.ndarray) -> dict[str, np.ndarray]:
    """Each column of a matrix is a group of its own."""
    columns = [column for part in parts for column in (part.T if part.ndim == 2 else [part])]
    return {str(index): column for index, column in enumerate(columns)}
