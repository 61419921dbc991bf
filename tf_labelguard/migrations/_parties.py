"""The parties' state as releases d173890 and 89a01bb left it under `out`.

Runs of protocol 2 only need their settings rewritten. Runs of protocol 1 took the rows in the order of their
IDs' text, and those that 89a01bb began had a key each, and a shadow that saw all the head's inputs. Such a
run is closed, and the command that would have resumed it begins a new one from its last checkpoint.
"""

import contextlib
import copy
import hashlib
import io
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
from tf_labelguard._base._compat import fresh_copy
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import create_secret
from tf_labelguard._base._ids import id_numbers
from tf_labelguard.evaluate._halves import Encoding
from tf_labelguard.guards import parse
from tf_labelguard.migrations._account import was_served
from tf_labelguard.migrations._reports import _charge_name
from tf_labelguard.parties.matching._seats import Seat
from tf_labelguard.parties.rows._reading import as_files
from tf_labelguard.parties.rows._schedule import shuffled
from tf_labelguard.parties.rows._spool import Spool
from tf_labelguard.parties.runs._active import begin_run
from tf_labelguard.parties.runs._folder import ANSWERED, CHECKPOINT, ENCODER, RESULT, RUN, RunStore
from tf_labelguard.parties.runs._history import KEY, History
from tf_labelguard.parties.runs._learner import Learner
from tf_labelguard.parties.runs._passive import PassiveSide
from tf_labelguard.parties.runs._terms import ActiveTerms, Terms
from tf_labelguard.parties.wire._protocol import VERSION, Message
from tf_labelguard.privacy._cost import Cost
from tf_labelguard.privacy._key import read_key
from tf_labelguard.privacy._opening import open_account
from tf_labelguard.privacy._randomized_response import Mechanism
from tf_labelguard.split._parties import _values_in
from tf_labelguard.tabular import Encoder
from tf_labelguard.tabular._read import open_table

# Marks a run of protocol 1 whose checkpoint is as it was. Has its epsilon, whether 89a01bb began it,
# and its labels' digest if that release stored it.
_OLD = "protocol_1.json"
_CLOSED = {"failed": "It is of protocol 1."}


def upgrade_active(history: History) -> None:
    runs = history.runs
    if earlier := [store for store in runs.all() if store.readable(RUN).get("protocol") in (1, 2)]:
        revision = _upgrade_key(earlier, history)
        for store in earlier:
            _rewrite_settings(store, history, revision)
    for folder in sorted(runs.folder.iterdir()):
        if re.fullmatch(r"[0-9a-f]{16}", folder.name):
            _import_format_1(folder, history)
    _convert([store for store in runs.all() if store.has(_OLD)], history)


def _convert(old: Sequence[RunStore], history: History) -> None:
    resumed = next((store for store in reversed(old) if _would_resume(store, history)), None)
    if resumed and resumed.has(KEY) and not history.key_file.exists():
        create_secret(history.key_file, (resumed.folder / KEY).read_text())
    for store in old:
        if store.has(KEY):
            _settle_key(store, history)
    if resumed:
        _go_on_from(resumed, history)
    for store in old:
        parent = history.runs.last_published() if history.terms.warm_start else None
        is_wanted = store.name.endswith(history.tag) or (parent and store.name == parent.name)
        if is_wanted and "privacy" in store.readable(RESULT):
            _rewrite_checkpoint(store, history)
            (store.folder / _OLD).unlink()


def upgrade_passive(side: PassiveSide, plan: Message) -> None:
    """Makes a parent of the run that the plan goes on from, if 89a01bb stored that."""
    for folder in side.runs.folder.glob(f"{plan.parent}-*") if plan.parent else ():
        if side.runs.latest(plan.parent) is None:
            state = _read_format_1(folder / CHECKPOINT)
            with side.runs.new_run(0, plan.parent) as draft:
                draft.save_document(ENCODER, _encoding("partner", side.terms, side.spool, plan.order_seed))
                draft.save_checkpoint(int(state.pop("step")), state)
        _publish.discard(folder)


def _only_seat(terms: Terms, groups: Sequence[str] = ()) -> dict[str, Seat]:
    return {"": Seat(list(range(len(terms.spec.cut))), list(groups))}


def _settings(old: Mapping[str, Any], terms: ActiveTerms, has_proof: bool, revision: int) -> dict[str, Any]:
    """The epochs and the cut were not stored. They are right for the one command that can resume the run."""
    return {
        "protocol": VERSION,
        **{name: old[name] for name in ("run", "order_seed", "checkpoint_every")},
        **{
            name: old.get(name, blank)
            for name, blank in {"parent": "", "rows": 0, "labels_digest": ""}.items()
        },
        "epochs": terms.epochs,
        "seats": _only_seat(terms, old.get("groups", ())),
        "has_proof": has_proof,
        "revision": revision,
        "sum_kl": None,
    }


def _upgrade_key(earlier: Sequence[RunStore], history: History) -> int:
    """Returns the latest revision, which only the account recorded."""
    key_file, account_dir = history.key_file, history.account_dir
    keyed = [store for store in earlier if (old := store.document(RUN))["key"] and not old["is_released"]]
    for needed in (key_file, Path(account_dir or f"{key_file.resolve()}.account")):
        if any(store.has_answers() for store in keyed) and not needed.exists():
            raise InputError(f"{needed} is missing, which the runs in `out` used. Restore it from a backup.")
    if not key_file.exists():
        return 0
    was_served(key_file, account_dir)
    account, guard = open_account(key_file, account_dir), history.terms.chosen_guard
    if guard.needs_groups:
        return max((each.revision for each in account.summary.charges if each.task == "label"), default=0)
    # Label DP named a charge by a hash of its settings, so its revision is found by trying.
    tried = (Mechanism(getattr(guard, "strength", 0.0), ((1, 2),), "label", n) for n in range(10_000))
    revisions = {_charge_name(account, mechanism, 0): number for number, mechanism in enumerate(tried)}
    paid = (account.summary.earlier or {}).get("paid", ())
    return next((revisions[name] for name in reversed(paid) if name in revisions), 0)


def _rewrite_settings(store: RunStore, history: History, revision: int) -> None:
    old = store.document(RUN)
    if old["protocol"] == 1 and (old["is_released"] or not store.has(RESULT)):
        store.save_document(_OLD, {"epsilon": old["epsilon_apart"], "is_first": old["is_released"]})
        if not store.has(RESULT):
            store.save_document(RESULT, _CLOSED)
    store.save_document(RUN, _settings(old, history.terms, old["has_proof"], revision))


def _import_format_1(folder: Path, history: History) -> None:
    runs, terms, has_key = history.runs, history.terms, (folder / KEY).exists()
    if (folder / CHECKPOINT).exists() or any(folder.glob("*.step")):
        old, labels, state = (_read_format_1(folder / name) for name in (RUN, "labels.json", CHECKPOINT))
        step = int(state.pop("step"))
        epsilon = _epsilon_of(folder, state)
        if has_key and not epsilon:  # It stopped before its second checkpoint.
            epsilon = getattr(terms.chosen_guard, "strength", 1.0) if terms.has_proof else 1.0
        if epsilon and not has_key:
            raise _damage(folder / KEY)
        if runs.latest(folder.name) is None:
            with runs.new_run(runs.next_sequence(), folder.name) as draft:
                draft.save_document(RUN, _settings(old, terms, has_key, revision=0))
                draft.save_document(_OLD, {"epsilon": epsilon, "is_first": True, **labels})
                draft.save_document(RESULT, _CLOSED)
                draft.save_checkpoint(step, state)
                draft.write(ANSWERED, [max(step, 1).to_bytes(8, "little")])
                if has_key:
                    shutil.copy(folder / KEY, draft.folder)
    _publish.discard(folder)


def _epsilon_of(folder: Path, state: Mapping[str, np.ndarray]) -> float:
    """Without a result, it is the accountant's total: the first float64 scalar of a checkpoint."""
    if (folder / RESULT).exists():
        guard = parse(_read_format_1(folder / RESULT)["runs"][0]["guard"])
        return guard.strength if guard.has_proof else 0.0
    totals = [values for values in _values_in(state) if values.dtype == np.float64 and not values.ndim]
    return float(totals[0]) if totals else 0.0


def _would_resume(store: RunStore, history: History) -> bool:
    terms, spool, latest = history.terms, history.spool, history.runs.latest(history.tag)
    if store.readable(RESULT) != _CLOSED or (latest and latest.name != store.name):
        return False
    if latest:
        return not store.has(KEY) or store.document(RUN)["labels_digest"] == spool.labels_digest
    asks_for_more = terms.warm_start or terms.run_name or terms.looks or terms.users or terms.revision
    is_plain = terms.match == "exact" and terms.partners == 1 and not (asks_for_more or terms.needs_groups)
    is_reference = as_files(terms.data) and terms.spec.feed is None and not terms.spec.shadow_columns
    if not (is_plain and is_reference and terms.has_proof == store.document(RUN)["has_proof"]):
        return False
    labels = spool.labels(spool.ids.read())[_text_order(terms, spool), 0]
    return hashlib.sha256(labels.astype(np.uint8).tobytes()).hexdigest() == store.document(_OLD).get("digest")


def _settle_key(store: RunStore, history: History) -> None:
    """A run's own key has become that of `out`, or else what it spent is charged to that one."""
    account = open_account(history.key_file, history.account_dir)
    if read_key(store.folder / KEY).secret == account.key.secret:
        was_served(history.key_file, history.account_dir)
    else:
        run, epsilon = store.document(RUN)["run"], store.document(_OLD)["epsilon"]
        account.carry(f"the key of the run {run}", Cost(epsilon))
    (store.folder / KEY).unlink()


def _go_on_from(store: RunStore, history: History) -> None:
    """For at least one whole epoch, in which every row's report is drawn again, and now recorded."""
    old, terms, spool = store.document(RUN), history.terms, history.spool
    if not store.has(ENCODER):
        store.save_document(ENCODER, _encoding("own", terms, spool, bytes.fromhex(old["order_seed"])))
    if store.document(_OLD)["is_first"]:
        _rewrite_checkpoint(store, history)
    steps_per_epoch = -(-int(0.8 * len(spool.ids)) // terms.batch_size)
    epochs = max(terms.epochs - store.checkpoint()[0] // steps_per_epoch, 1)
    run, fixed = hashlib.sha256(old["run"].encode()).hexdigest()[:16], {"order_seed": old["order_seed"]}
    begin_run(_apart(history), run, _only_seat(terms), {"": spool.ids}, store, epochs=epochs, **fixed)


def _apart(history: History) -> History:
    """For a learner that only converts. The user's own optimizer and monitor are left for the run."""
    terms = copy.copy(history.terms)
    terms.optimizer = fresh_copy(keras.optimizers.get(terms.optimizer), follows_rate=False)
    terms.monitor = None
    return History(terms, history.runs, history.spool)


def _rewrite_checkpoint(store: RunStore, history: History) -> None:
    """It has the head's variables, the guard's, and then the optimizer's, with the head's slots first.

    The shadow is kept only if it saw no input of ours, and so has the same shapes.
    """
    (step, state), learner = store.checkpoint(), Learner(_apart(history), store.document(ENCODER))
    learner.party.state()  # Builds the optimizers.
    head, values = learner.half.model.variables, _values_in(state)
    if not _assign_first_fit(head, values[: len(head)]):
        raise InputError("The run of an earlier release in `out` had other columns. Give the same as then.")
    _assign_first_fit(learner.party.optimizer.variables, values[len(head) :])
    if learner.shareable and not learner.half.names:
        _assign_first_fit(learner.shareable.model.variables, values[len(head) :])
    store.save_checkpoint(step, learner.party.state())


def _assign_first_fit(variables: Sequence[keras.Variable], values: Sequence[np.ndarray]) -> bool:
    """Assigns the first stretch of `values` that has the variables' shapes and kinds."""
    wanted = [(tuple(each.shape), "float" in each.dtype) for each in variables]
    held = [(each.shape, each.dtype.kind == "f") for each in values]
    start = next((at for at in range(len(held) + 1) if held[at : at + len(wanted)] == wanted), None)
    for variable, value in zip(variables, values[start:], strict=False) if start is not None else ():
        variable.assign(value)
    return start is not None


def _text_order(terms: Terms, spool: Spool) -> np.ndarray:
    """The rows' places in the spool, in the order of their IDs' text."""
    files = as_files(terms.data)
    if files is None:
        raise InputError("An earlier release began this run on a file. Give the same file as `data`.")
    with open_table(files.path, columns=files.columns, categorical=[terms.ids]) as source:
        texts = [text for batch in source.batches([terms.ids]) for text in batch.column(0).to_pylist()]
    return np.searchsorted(spool.ids.read(), id_numbers(sorted(texts, key=str.encode)))


def _encoding(group: str, terms: Terms, spool: Spool, seed: bytes) -> dict[str, Any]:
    """89a01bb stored none, and fitted it at each start to the four fifths of the rows that it trained on."""
    order = _text_order(terms, spool)[shuffled(len(spool.ids), seed, "split")]
    trained = spool.ids.read()[np.sort(order[: int(0.8 * len(order))])]
    encoder = Encoder.fit(spool.features(trained), spool.feature_names, np.arange(len(trained)))
    return Encoding({group: encoder}, len(trained)).to_dict()


def _read_format_1(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
        data = path.read_bytes()
        content = dict(np.load(io.BytesIO(data)) if path.name == CHECKPOINT else json.loads(data))
        if content.pop("format") == 1:
            return content
    raise _damage(path)


def _damage(path: Path) -> InputError:
    return InputError(
        f"{path} is missing or damaged. Restore it from a backup. Or move its folder away, after which "
        "the statement no longer counts what that run spent."
    )
