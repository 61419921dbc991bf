"""The guard whose shadow learns from noisy counts of groups."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._saving import register
from tf_labelguard.guards._host import row_name_columns
from tf_labelguard.guards._keyed_guard import KeyedGuard
from tf_labelguard.guards._shadow_guard import labelled_rows
from tf_labelguard.guards._step_parts import Batches, RowNames, Target
from tf_labelguard.ops._inputs import as_tensor, per_row
from tf_labelguard.ops._replicas import replica_count
from tf_labelguard.pooling._choice import GroupChoice, choose_groups
from tf_labelguard.pooling._counting import Batch
from tf_labelguard.pooling._pool import Labeller, Terms, release_and_fit
from tf_labelguard.privacy._account import Account
from tf_labelguard.privacy._opening import PathLike
from tf_labelguard.privacy._statement import PrivacyStatement
from tf_labelguard.privacy._tasks import LabelTask

_NO_GROUPS = "Pooled labels need groups=, the partner's columns to count by, such as its user and its ad."
_GROUPS_ARE_THEIRS = "The groups are the partner's own, and the gradient does not hide them."


@register
class PooledLabels(KeyedGuard):
    """Makes all that the partner receives follow from noisy counts of positives in its groups of rows.

    The served head learns from true labels. A shadow head learns from soft labels that are fitted to the
    counts, and gives the partner's gradient. All training rows are counted before the first step, by `fit`
    or `prepare`, and epochs are free. An example is counted once, with its first label and its first tokens,
    so training needs its ID and `key_file`. Unless `groups=` names them, `lg.protect` chooses the groups from
    the partner's inputs.

    Args:
        sum_kl: The leak of one release. No attack passes AUC 0.731 at 0.758, or 0.60 at 0.128.
        key_file, account_dir, task: As for `LabelDP`. Releases are kept in the key's account, and reused.
        max_epsilon: A release that would take a label's epsilon, at its delta, above this is refused. By
            default it is the epsilon of one release.
        revision: Another number counts the same rows again, spends `sum_kl` again, and forgets the counts
            of other revisions.
        **kwargs: As for `Guard`.

    Example:
        ad = keras.Input([], dtype="int64", name="ad")
        model = keras.Model(ad, keras.layers.Dense(1)(keras.layers.Embedding(10, 4, name="tower")(ad)))
        guard = lg.PooledLabels(sum_kl=0.758, key_file="labels.key")
        model = lg.protect(model, cut="tower", guard=guard, groups="ad", ids="id")
    """

    _remedy = "Lower sum_kl."

    def __init__(
        self,
        sum_kl: float = 0.758,
        *,
        key_file: PathLike | None = None,
        account_dir: PathLike | None = None,
        max_epsilon: float | None = None,
        task: str = "label",
        revision: int = 0,
        **kwargs: Any,
    ) -> None:
        terms = Terms(sum_kl, str(task), revision)
        super().__init__(
            terms.cost,
            key_file=key_file,
            account_dir=account_dir,
            max_epsilon=max_epsilon,
            task=task,
            revision=revision,
            **kwargs,
        )
        self._terms = terms
        self._labeller: Labeller | None = None
        self._choice: GroupChoice | None = None  # Unless the user named the groups.

    @property
    def sum_kl(self) -> float:
        return self._terms.cost.sum_kl

    @property
    def needs_groups(self) -> bool:
        return self.enabled

    def check_targets(self, targets: Sequence[Target]) -> None:
        tasks = [output.task for output in self._guarded(targets)] if self.enabled else []
        if len(tasks) > 1 or any((task.columns, task.classes) != (1, 2) for task in tasks):
            raise ValueError(
                "Pooled labels protect one binary label. Name the other outputs in public=, or use label DP."
            )

    def prepare(self, batches: Batches) -> None:
        if not self.enabled or not self._books.is_chief:
            return
        self._labeller = None  # If this fails, no step may go on with the labels of other rows.
        account = self._begin_training()
        self._choice = self._choose_groups(account, batches)
        to_count = (self._to_count(*labelled_rows(*batch)) for batch in batches())
        self._labeller = release_and_fit(account, to_count, self._terms, self.max_epsilon)
        self.accountant.write(account.mark())

    def _choose_groups(self, account: Account, batches: Batches) -> GroupChoice | None:
        """The first day's choice stands, since other columns would count the same rows again."""
        boundary = self._runtime.boundary
        if boundary is None or not boundary.partner_inputs or "groups" in boundary.row_names:
            return None
        terms = f"{self.task}/{self.revision}"
        with account.locked():
            kept = account.summary.group_choices.get(terms)
        if kept and {*(choice := GroupChoice.from_json(kept)).inputs} <= {*boundary.partner_inputs}:
            return choice
        labelled = (labelled_rows(*batch) for batch in batches())
        choice = choose_groups(_as_arrays(_partners_inputs(row_names)) for _, row_names in labelled)
        if not choice:
            raise InputError(f"No input of the partner's can serve as a group. {choice} {_NO_GROUPS}")
        with account.locked():
            account.update(group_choices={**account.summary.group_choices, terms: choice.to_json()})
        print(f"Pooled labels chose their groups. {choice}", file=sys.stderr)
        return choice

    def _group_tensors(self, row_names: RowNames, labels: tf.Tensor) -> dict[str, tf.Tensor]:
        """What `_tokens` needs of a batch."""
        if row_names.get("looks") is not None:
            raise ValueError("looks= is for label DP. To count the same rows again, raise revision=.")
        if row_names.get("groups") is not None or not (inputs := _partners_inputs(row_names)):
            return _group_columns(row_names, labels)
        if self._choice is None or replica_count() > 1:  # Only the chief knows the choice.
            return inputs
        return {name: inputs[name] for name in self._choice.inputs}

    def _tokens(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return arrays if self._choice is None else self._choice(arrays)

    def _to_count(self, targets: Sequence[Target], row_names: RowNames) -> Batch:
        self.check_targets(targets)
        (labels,), _ = self._true_classes(targets)
        names = {role: column.numpy() for role, column in row_name_columns(row_names, labels).items()}
        groups = self._tokens(_as_arrays(self._group_tensors(row_names, labels)))
        return groups, labels.numpy(), {**names, "weights": row_names.get("weights")}

    def _privatize(self, targets: Sequence[Target], row_names: RowNames) -> tuple[list[tf.Tensor], tf.Tensor]:
        (labels,), valid = self._true_classes(targets)
        self._count_positives(self._guarded(targets)[0].task, labels)

        def soft_labels(account: Account, arrays: dict[Any, np.ndarray]) -> np.ndarray:
            if self._labeller is None:
                raise ValueError(
                    "Pooled labels count all training rows before the first step. Use fit, or call prepare."
                )
            tokens = self._tokens({name: arrays["group", name] for name in groups})
            return self._labeller(tokens, arrays)[:, None]

        groups = self._group_tensors(row_names, labels)
        columns: dict[Any, tf.Tensor] = {("group", name): column for name, column in groups.items()}
        columns |= row_name_columns({**row_names, "features": None}, labels)
        soft, sendable = self._private_labels(
            soft_labels, columns, valid, tf.TensorSpec([None, 1], tf.float32)
        )
        return [soft[:, 0]], sendable

    def load_own_variables(self, store: Any) -> None:
        self.accountant.load_old(store)

    def privacy_statement(self, *, positive_rate: float | None = None) -> PrivacyStatement:
        statement = super().privacy_statement(positive_rate=positive_rate)
        if not self.enabled:
            return statement
        groups = f"{_GROUPS_ARE_THEIRS} {self._choice or ''}".strip()
        return replace(statement, assumptions=(*statement.assumptions, groups))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "sum_kl": self.sum_kl}

    def call(self, inputs: Any) -> Any:
        raise ValueError('PooledLabels is no bare layer. Use lg.protect(guard="pooled").')

    def _describe(self) -> str:
        return f"pooled labels: Gaussian noise on group counts, of sumKL {self.sum_kl:g} for each release"

    def _as_shares(self, task: LabelTask, private: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        positive = tf.reshape(tf.cast(private, dtype), [-1, 1, 1])
        return tf.concat([1 - positive, positive], 2)

    def _row_losses(
        self, task: LabelTask, probabilities: tf.Tensor, private: tf.Tensor, tasks: int
    ) -> tf.Tensor:
        shares = self._as_shares(task, private, probabilities.dtype)
        return -tf.reduce_sum(shares * tf.math.log(probabilities + 1e-30), 2)


def _as_fit_gives(values: Any) -> tf.Tensor:
    """Floats become float32, so that counting and training see the same tokens."""
    tensor = as_tensor("groups", values)
    return tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor


def _partners_inputs(row_names: RowNames) -> dict[str, tf.Tensor]:
    return {name: _as_fit_gives(values) for name, values in row_names.get("features", {}).items()}


def _as_arrays(tensors: Mapping[str, tf.Tensor]) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in tensors.items()}


def _group_columns(row_names: RowNames, labels: tf.Tensor) -> dict[str, tf.Tensor]:
    """Each column of a matrix is a group of its own. Columns that have no name are numbered."""
    if (groups := row_names.get("groups")) is None:
        raise ValueError(_NO_GROUPS)
    columns: dict[str, tf.Tensor] = {}
    is_named = isinstance(groups, Mapping)
    for name, part in groups.items() if is_named else enumerate(tf.nest.flatten(groups)):
        tensor = _as_fit_gives(part)
        parts = tf.unstack(tensor, axis=1) if tensor.shape.rank == 2 else [tensor]
        for index, column in enumerate(parts):
            own_name = f"{name}[{index}]" if len(parts) > 1 else str(name)
            column = per_row(column, labels, "Each group must have one value for each row.")
            columns[own_name if is_named else str(len(columns))] = column
    return columns
