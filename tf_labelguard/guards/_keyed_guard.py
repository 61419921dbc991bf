"""What both guards with a proof share: a key, its account, and the mark that their weights keep of it."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._saving import read_format, with_format
from tf_labelguard.guards._host import is_chief, on_host
from tf_labelguard.guards._shadow_guard import ShadowGuard
from tf_labelguard.ops._errors import require
from tf_labelguard.ops._replicas import summed
from tf_labelguard.privacy._account import Account, Mark
from tf_labelguard.privacy._cost import Cost, cap_for, worst_bounds
from tf_labelguard.privacy._key import read_key
from tf_labelguard.privacy._opening import PathLike, open_account
from tf_labelguard.privacy._rows import NEEDS_IDS
from tf_labelguard.privacy._statement import PrivacyStatement

_FORMAT = 2
_ONE_KEY = "Each example keeps its ID, and is never trained on under another key."
_BY_EXAMPLE = "A user with m examples spends m times as much. users= makes the user the unit."


class MarkWeight(keras.layers.Layer):
    """Holds the account's mark, so that every checkpoint and saved model has it."""

    def __init__(self) -> None:
        super().__init__(name="accountant", dtype="float32")
        shape = Mark().as_array().shape
        self.mark = self.add_weight(
            name="mark", shape=shape, dtype="int64", initializer="zeros", trainable=False
        )
        self.first_labels: np.ndarray | None = None  # Set by `migrations`, until an account takes them.
        self.built = True

    def read(self) -> Mark:
        with tf.init_scope():
            return Mark.from_bytes(self._copies()[0].numpy())

    def write(self, mark: Mark) -> None:
        with tf.init_scope():
            for copy in self._copies():
                tf.raw_ops.AssignVariableOp(resource=copy.handle, value=mark.as_array())

    def _copies(self) -> tuple[tf.Variable, ...]:
        return tuple(getattr(self.mark.value, "values", (self.mark.value,)))

    def load_own_variables(self, store: Any) -> None:
        if len(store.keys()) == 1:
            super().load_own_variables(store)
        else:
            self.load_old(store)

    def load_old(self, store: Any) -> None:
        if len(store.keys()):
            from tf_labelguard.migrations._models import load_old_mark

            load_old_mark(self, [store[str(index)][...] for index in range(len(store.keys()))])


@dataclass(eq=False)
class _Books:
    """State that Keras must neither track nor save."""

    key_file: str | None
    account_dir: str | None
    is_chief: bool
    account: Account | None = None
    refusal: ValueError | None = None  # Why the latest step sent nothing.
    syncs_each_step: bool = True


class KeyedGuard(ShadowGuard):
    """A subclass makes its private labels through `_private_labels`. `cost` is that of its name."""

    def __init__(
        self,
        cost: Cost,
        *,
        key_file: PathLike | None,
        account_dir: PathLike | None,
        max_epsilon: float | None,
        task: str,
        revision: int,
        **kwargs: Any,
    ) -> None:
        if kwargs.pop("seed", None) is not None:
            raise ValueError("A guard with a proof takes no seed. Its noise follows from key_file.")
        super().__init__(**{**kwargs, "dtype": "float32"})
        self._cap, self._given_cap = cap_for(cost, max_epsilon), max_epsilon
        self._task_name, self._revision = str(task), _checks.count("revision", revision, least=0)
        self._books = _Books(
            _absolute(key_file), _absolute(account_dir), is_chief(tf.distribute.get_strategy())
        )
        self.accountant = MarkWeight()

    @property
    def key_file(self) -> PathLike | None:
        """Set it if the key has moved since the model was saved."""
        return self._books.key_file

    @key_file.setter
    def key_file(self, path: PathLike | None) -> None:
        self._books.key_file, self._books.account = _absolute(path), None

    @property
    def account_dir(self) -> PathLike | None:
        return self._books.account_dir

    @account_dir.setter
    def account_dir(self, path: PathLike | None) -> None:
        self._books.account_dir, self._books.account = _absolute(path), None

    @property
    def max_epsilon(self) -> float:
        """A step that would take a label's total above this is refused."""
        return self._cap

    @max_epsilon.setter
    def max_epsilon(self, value: float) -> None:
        self._cap = self._given_cap = _checks.number("max_epsilon", value)

    @property
    def task(self) -> str:
        return self._task_name

    @property
    def revision(self) -> int:
        return self._revision

    @property
    def spent_epsilon(self) -> float:
        """The total so far for the most exposed example or user, over all runs and models with the key."""
        return worst_bounds(self._spent()[0]).epsilon

    def _open(self, mark: Mark) -> Account:
        books = self._books
        if books.key_file is None:
            raise InputError(NEEDS_IDS)
        if books.account is None:
            books.account = open_account(books.key_file, books.account_dir, mark)
        if self.accountant.first_labels is not None:
            from tf_labelguard.migrations._reports import keep_first_labels

            keep_first_labels(books.account, self.accountant.first_labels)
            self.accountant.first_labels = None
        books.account.require(mark)
        return books.account

    def _begin_training(self) -> Account:
        """Reads the key again, so that what is wrong is said before the first step."""
        self._books.account = None
        return self._open(self.accountant.read())

    def _readable_account(self) -> Account | None:
        """It makes no key. A model that is away from its key still knows what its weights have spent."""
        books, mark = self._books, self.accountant.read()
        if not books.is_chief or books.key_file is None or not os.path.exists(books.key_file):
            return None
        if mark.key and mark.key != read_key(books.key_file).fingerprint:
            return None
        return self._open(mark)

    def _spent(self) -> tuple[list[Cost], bool]:
        """The costs of the most exposed labels, and whether they are by user."""
        if (account := self._readable_account()) is None:
            mark = self.accountant.read()
            return [mark.cost], bool(mark.by_user)
        return account.spent(), bool(account.summary.by_user)

    def _private_labels(
        self,
        function: Callable[[Account, dict[Any, np.ndarray]], np.ndarray],
        columns: Mapping[Any, tf.Tensor],
        valid: tf.Tensor,
        spec: tf.TensorSpec,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`function`'s matrix for this batch, and whether it may be sent. Only it sees true labels."""
        if self.key_file is None:
            raise InputError(NEEDS_IDS)

        def answer(arrays: dict[Any, np.ndarray], held: np.ndarray, faults: np.ndarray) -> list[Any]:
            books, mark = self._books, Mark.from_bytes(held)
            books.refusal = None
            try:
                if not faults:
                    with (books.account or self._open(mark)).locked() as account:
                        account.require(mark)
                        private = function(account, arrays)
                        if books.syncs_each_step:
                            account.sync()
                        return [private, account.mark().as_array(), b""]
            except ValueError as error:
                books.refusal = error
            nothing = np.zeros((len(next(iter(arrays.values()))), spec.shape[1]), spec.dtype.as_numpy_dtype)
            return [nothing, held, str(books.refusal or "").encode()]

        handle = self.accountant.mark.value.handle  # This replica's own copy.
        held = tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.int64)
        faults = summed(tf.cast(~valid, tf.int32))
        specs = [
            tf.TensorSpec([None, spec.shape[1]], spec.dtype),
            tf.TensorSpec(self.accountant.mark.shape, tf.int64),
            tf.TensorSpec([], tf.string),
        ]
        private, mark, refusal = on_host(answer, columns, [held, faults], specs)
        if tf.executing_eagerly():
            self.check()
        is_accepted = refusal == ""
        require(is_accepted, refusal)
        with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=mark)]):
            return tf.ensure_shape(private, spec.shape), is_accepted & (faults == 0)

    def check(self) -> None:
        refusal, self._books.refusal = self._books.refusal, None
        if refusal is not None:
            raise refusal from None
        super().check()

    @contextlib.contextmanager
    def during_fit(self) -> Iterator[None]:
        """Encloses a `fit`, whose gradients leave the process only in what it saves."""
        self._books.syncs_each_step = False
        try:
            yield
        finally:
            self._books.syncs_each_step = True
            self._sync()

    def end_epoch(self) -> dict[str, float]:
        """Returns figures for the logs, which no true label enters."""
        self._sync()
        return {"epsilon": self.spent_epsilon}

    def _sync(self) -> None:
        """What is saved may reach the partner, so the account is on disk first."""
        if self._books.account is not None:
            self._books.account.sync()

    def save_own_variables(self, store: Any) -> None:
        self._sync()
        super().save_own_variables(store)

    def running_state(self) -> dict[str, np.ndarray]:
        self._sync()
        return {}

    def restore_running_state(self, state: Mapping[str, np.ndarray]) -> None:
        if self.enabled and self.key_file is not None and self.accountant.read() != Mark():
            self._begin_training()

    def privacy_statement(self, *, positive_rate: float | None = None) -> PrivacyStatement:
        statement = super().privacy_statement(positive_rate=positive_rate)
        if not self.enabled:
            return statement
        costs, by_user = self._spent()
        if by_user:
            statement = replace(statement, unit="all labels of one user, over all days")
        assumptions = (*statement.assumptions, _ONE_KEY, *(() if by_user else [_BY_EXAMPLE]))
        return replace(statement.with_cost(*costs), assumptions=assumptions)

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("key_file", "account_dir", "task", "revision")}
        return with_format({**super().get_config(), **own, "max_epsilon": self._given_cap}, _FORMAT)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "KeyedGuard":
        if config.get("format", 1) < _FORMAT:
            from tf_labelguard.migrations._models import guard_config

            config = guard_config(config)
        return cls(**read_format(config, _FORMAT))


def _absolute(path: PathLike | None) -> str | None:
    return None if path is None else os.path.abspath(path)
