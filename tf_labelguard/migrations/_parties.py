"""The parties' state as releases d173890 and 89a01bb left it under `out`.

Runs of protocol 2 only need their settings rewritten. Runs of protocol 1 took the rows in the order of their
IDs' text, and those that 89a01bb began had a key each, and a shadow that saw all the head's inputs. Such a
run is closed, and the command that would have resumed it begins a new one from its last checkpoint.
"""

import dataclasses
import hashlib
import json
import re
import shutil
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from tf_labelguard._base import _publish
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import create_secret
from tf_labelguard._base._ids import id_numbers
from tf_labelguard._base._optimizers import fresh_copy
from tf_labelguard.evaluate._halves import Encoding
from tf_labelguard.guards import parse
from tf_labelguard.migrations._account import was_served
from tf_labelguard.migrations._reports import _charge_name
from tf_labelguard.parties.matching._matching import Matched
from tf_labelguard.parties.matching._seats import Seat
from tf_labelguard.parties.rows._reading import Files
from tf_labelguard.parties.rows._spool import Spool
from tf_labelguard.parties.runs._active import ActiveRuns, RunSettings
from tf_labelguard.parties.runs._folder import ANSWERED, CHECKPOINT, ENCODER, RESULT, RUN, RunStore, readable
from tf_labelguard.parties.runs._history import KEY
from tf_labelguard.parties.runs._learner import Learner
from tf_labelguard.parties.runs._passive import PassiveSide
from tf_labelguard.parties.runs._record import has_answers
from tf_labelguard.parties.wire._protocol import Message
from tf_labelguard.privacy._cost import Cost
from tf_labelguard.privacy._key import read_key
from tf_labelguard.privacy._opening import open_account
from tf_labelguard.privacy._randomized_response import Mechanism
from tf_labelguard.tabular import Encoder
from tf_labelguard.tabular._read import open_table

# Marks a run of protocol 1 whose checkpoint is as it was. Has its epsilon, whether 89a01bb began it,
# and its labels' digest if that release stored it.
_OLD = "protocol_1.json"
_CLOSED = {"failed": "It is of protocol 1."}


def upgrade_active(runs: ActiveRuns, source: Any, id_column: str) -> None:
    if earlier := [store for store in runs.stored.all() if readable(store, RUN).get("protocol") in (1, 2)]:
        revision = _upgrade_key(earlier, runs)
        for store in earlier:
            _rewrite_settings(store, runs, revision)
    for folder in sorted(runs.stored.folder.iterdir()):
        if re.fullmatch(r"[0-9a-f]{16}", folder.name):
            _import_format_1(folder, runs)
    if old := [store for store in runs.stored.all() if store.has(_OLD)]:
        optimizer = fresh_copy(keras.optimizers.get(runs.terms.optimizer), follows_rate=False)
        terms = dataclasses.replace(runs.terms, optimizer=optimizer, monitor=None)  # Those are for the run.
        _convert(old, ActiveRuns(runs.stored, runs.spool, runs.head, terms), source, id_column)


def _convert(old: Sequence[RunStore], runs: ActiveRuns, source: Any, id_column: str) -> None:
    resumed = next((store for store in reversed(old) if _would_resume(store, runs, source, id_column)), None)
    if resumed and resumed.has(KEY) and not runs.history.key_file.exists():
        create_secret(runs.history.key_file, (resumed.folder / KEY).read_text())
    for store in old:
        _settle_key(store, runs)
    if resumed:
        _go_on_from(resumed, runs, source, id_column)
    for store in old:
        is_parent = runs.terms.warm_start and store.name == getattr(runs.stored.last_published(), "name", "")
        if "privacy" in readable(store, RESULT) and (is_parent or store.name.endswith(runs.tag)):
            step, state = store.checkpoint()
            store.save_checkpoint(step, _learner_at(state, store.document(ENCODER), runs).party.state())
            (store.folder / _OLD).unlink()


def upgrade_passive(side: PassiveSide, plan: Message, source: Any, id_column: str) -> None:
    """Makes a parent of the run that the plan goes on from, if 89a01bb stored that."""
    for folder in side.runs.folder.glob(f"{plan.parent}-*") if plan.parent else ():
        if side.runs.latest(plan.parent) is None:
            numbers = _numbers_in_text_order(source, id_column)
            with side.runs.new_run(0, plan.parent) as draft:
                draft.save_document(
                    ENCODER,
                    _encoding("partner", side.spool, side.spool.feature_names, numbers, plan.order_seed),
                )
                draft.save_checkpoint(*_checkpoint_of(folder))
        _publish.discard(folder)


def _settings(old: Mapping[str, Any], runs: ActiveRuns, *, has_proof: bool) -> dict[str, Any]:
    """The epochs and the cut were not stored. They are right for the one command that can resume the run."""
    settings = RunSettings(
        run=old["run"],
        parent=old.get("parent", ""),
        order_seed=old["order_seed"],
        epochs=runs.terms.epochs,
        checkpoint_every=old["checkpoint_every"],
        rows=old.get("rows", 0),
        seats={"": Seat(list(range(len(runs.head.cut.tensors))), old.get("groups", []))},
        has_proof=has_proof,
        revision=0,
        sum_kl=None,
        labels_digest=old.get("labels_digest", ""),
    )
    return dataclasses.asdict(settings)


def _upgrade_key(earlier: Sequence[RunStore], runs: ActiveRuns) -> int:
    """Returns the latest revision, which only the account recorded."""
    key_file, account_dir = runs.history.key_file, runs.terms.account_dir
    keyed = [store for store in earlier if (old := store.document(RUN))["key"] and not old["is_released"]]
    for needed in (key_file, Path(account_dir or f"{key_file.resolve()}.account")):
        if any(map(has_answers, keyed)) and not needed.exists():
            raise InputError(f"{needed} is missing, which the runs in `out` used. Restore it from a backup.")
    if not key_file.exists():
        return 0
    was_served(key_file, account_dir)
    account, epsilon = open_account(key_file, account_dir), getattr(runs.terms.guard, "strength", 0.0)
    if runs.terms.needs_groups:
        return account.latest_revision()
    # Label DP named a charge by a hash of its settings, so its revision is found by trying.
    names = {
        _charge_name(account, Mechanism(epsilon, ((1, 2),), "label", number), 0): number
        for number in range(10_000)
    }
    return [0, *(names[name] for name in (account.summary.earlier or {}).get("paid", ()) if name in names)][
        -1
    ]


def _rewrite_settings(store: RunStore, runs: ActiveRuns, revision: int) -> None:
    old = store.document(RUN)
    if old["protocol"] == 1 and (old["is_released"] or not store.has(RESULT)):
        store.save_document(_OLD, {"epsilon": old["epsilon_apart"], "is_first": old["is_released"]})
        if not store.has(RESULT):
            store.save_document(RESULT, _CLOSED)
    store.save_document(RUN, _settings(old, runs, has_proof=old["has_proof"]) | {"revision": revision})


def _import_format_1(folder: Path, runs: ActiveRuns) -> None:
    if (folder / CHECKPOINT).exists() or any(folder.glob("*.step")):
        old, (step, state) = _document_of(folder, RUN), _checkpoint_of(folder)
        epsilon = _epsilon_of(folder, state)
        if not epsilon and (folder / KEY).exists():  # It stopped before its second checkpoint.
            epsilon = getattr(runs.terms.guard, "strength", 1.0) if runs.terms.has_proof else 1.0
        if epsilon and not (folder / KEY).exists():
            raise _damage(folder / KEY)
        if runs.stored.latest(folder.name) is None:
            with runs.stored.new_run(runs.stored.next_sequence(), folder.name) as draft:
                draft.save_document(RUN, _settings(old, runs, has_proof=(folder / KEY).exists()))
                draft.save_document(
                    _OLD, {"epsilon": epsilon, "is_first": True, **_document_of(folder, "labels.json")}
                )
                draft.save_document(RESULT, _CLOSED)
                draft.save_checkpoint(step, state)
                draft.write(ANSWERED, [max(step, 1).to_bytes(8, "little")])
                if (folder / KEY).exists():
                    shutil.copy(folder / KEY, draft.folder)
    _publish.discard(folder)


def _epsilon_of(folder: Path, state: Mapping[str, np.ndarray]) -> float:
    """Without a result, it is the accountant's total: the first float64 scalar of a checkpoint."""
    if (folder / RESULT).exists():
        guard = parse(_document_of(folder, RESULT)["runs"][0]["guard"])
        return guard.strength if guard.has_proof else 0.0
    totals = [values for values in _values(state) if values.dtype == np.float64 and not values.ndim]
    return float(totals[0]) if totals else 0.0


def _would_resume(store: RunStore, runs: ActiveRuns, source: Any, id_column: str) -> bool:
    terms, old, latest = runs.terms, store.document(_OLD), runs.stored.latest(runs.tag)
    if readable(store, RESULT) != _CLOSED or (latest and latest.name != store.name):
        return False
    if latest:
        return not store.has(KEY) or store.document(RUN)["labels_digest"] == runs.spool.labels_digest
    asks_for_more = terms.warm_start or terms.run_name or terms.looks or terms.users or terms.revision
    is_plain = terms.match == "exact" and terms.partners == 1 and not (asks_for_more or terms.needs_groups)
    is_reference = isinstance(source, Files) and runs.head.feed is None and not runs.head.shadow_columns
    if not (
        is_plain and is_reference and "digest" in old and terms.has_proof == store.document(RUN)["has_proof"]
    ):
        return False
    numbers = _numbers_in_text_order(source, id_column)
    labels = runs.spool.labels(ascending := np.sort(numbers))[np.searchsorted(ascending, numbers), 0]
    return bool(hashlib.sha256(labels.astype(np.uint8).tobytes()).hexdigest() == old["digest"])


def _settle_key(store: RunStore, runs: ActiveRuns) -> None:
    """A run's own key has become that of `out`, or else what it spent is charged to that one."""
    if not store.has(KEY):
        return
    account = open_account(runs.history.key_file, runs.terms.account_dir)
    if read_key(store.folder / KEY).secret == account.key.secret:
        was_served(runs.history.key_file, runs.terms.account_dir)
    else:
        account.carry(
            f"the key of the run {store.document(RUN)['run']}", Cost(store.document(_OLD)["epsilon"])
        )
    (store.folder / KEY).unlink()


def _go_on_from(store: RunStore, runs: ActiveRuns, source: Any, id_column: str) -> None:
    """For at least one whole epoch, in which every row's report is drawn again, and now recorded."""
    old, (step, state), terms, spool = store.document(RUN), store.checkpoint(), runs.terms, runs.spool
    if store.has(ENCODER):
        fitted = store.document(ENCODER)
    else:
        numbers = _numbers_in_text_order(source, id_column)
        fitted = _encoding("own", spool, runs.feature_names, numbers, bytes.fromhex(old["order_seed"]))
    steps_per_epoch = -(-int(0.8 * len(spool.ids)) // terms.batch_size)
    run = hashlib.sha256(old["run"].encode()).hexdigest()[:16]
    settings = dataclasses.replace(
        runs.new_settings(run, {"": Seat(list(range(len(runs.head.cut.tensors))), [])}, len(spool.ids)),
        parent=old["run"],
        order_seed=old["order_seed"],
        epochs=max(terms.epochs - step // steps_per_epoch, 1),
    )
    if store.document(_OLD)["is_first"]:
        learner = _learner_at(state, fitted, runs)
    else:
        (learner := runs.learner(fitted)).restore(state)
    runs.create(settings, Matched(spool.ids, {}), fitted, learner)


def _learner_at(state: Mapping[str, np.ndarray], fitted: Mapping[str, Any], runs: ActiveRuns) -> Learner:
    """A state has the head's variables, the guard's, and then the optimizer's, with the head's slots first.

    The shadow is kept only if it saw no input of ours, and so has the same shapes.
    """
    learner, values = runs.learner(fitted), _values(state)
    learner.party.state()  # Builds the optimizers.
    if not _assign_first_fit(learner.half.model.variables, values[: len(learner.half.model.variables)]):
        raise InputError("The run of an earlier release in `out` had other columns. Give the same as then.")
    rest = values[len(learner.half.model.variables) :]
    _assign_first_fit(learner.party.optimizer.variables, rest)
    if learner.shareable and not learner.half.names:
        _assign_first_fit(learner.shareable.model.variables, rest)
    return learner


def _assign_first_fit(variables: Sequence[keras.Variable], values: Sequence[np.ndarray]) -> bool:
    """Assigns the first stretch of `values` that has the variables' shapes and kinds."""
    wanted = [(tuple(each.shape), "float" in each.dtype) for each in variables]
    held = [(each.shape, each.dtype.kind == "f") for each in values]
    start = next((at for at in range(len(held) + 1) if held[at : at + len(wanted)] == wanted), None)
    for variable, value in zip(variables, values[start:], strict=False) if start is not None else ():
        variable.assign(value)
    return start is not None


def _values(state: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    count = sum(name.startswith("variable/") for name in state)
    return [state[f"variable/{index}"] for index in range(count)]


def _numbers_in_text_order(files: Files, id_column: str) -> np.ndarray:
    with open_table(files.path, columns=files.columns, categorical=[id_column]) as source:
        texts = [
            text.encode() for batch in source.batches([id_column]) for text in batch.column(0).to_pylist()
        ]
    return id_numbers(sorted(texts))


def _encoding(
    group: str, spool: Spool, names: Sequence[str], numbers: np.ndarray, seed: bytes
) -> dict[str, Any]:
    """89a01bb stored none, and fitted it at each start to the four fifths of the rows that it trained on."""
    keys = np.frombuffer(hashlib.shake_128(seed + b"split").digest(8 * len(numbers)), "<u8")
    trained = np.sort(numbers[np.argsort(keys, kind="stable")[: int(0.8 * len(numbers))]])
    encoder = Encoder.fit(spool.features(trained), names, np.arange(len(trained)))
    return Encoding({group: encoder}, len(trained)).to_dict()


def _document_of(folder: Path, name: str) -> dict[str, Any]:
    try:
        if (document := json.loads((folder / name).read_bytes())).pop("format") == 1:
            return dict(document)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        pass
    raise _damage(folder / name)


def _checkpoint_of(folder: Path) -> tuple[int, dict[str, np.ndarray]]:
    try:
        with np.load(folder / CHECKPOINT) as arrays:
            state = dict(arrays)
        if state.pop("format") == 1:
            return int(state.pop("step")), state
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        pass
    raise _damage(folder / CHECKPOINT)


def _damage(path: Path) -> InputError:
    return InputError(
        f"{path} is missing or damaged. Restore it from a backup. Or move its folder away, after which "
        "the statement no longer counts what that run spent."
    )
