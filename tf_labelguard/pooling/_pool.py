"""Decides which rows need a new release, and has it charged and recorded before it is used."""

import contextlib
import fcntl
import os
import secrets
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard._base._files import sync_folder
from tf_labelguard.pooling import _noise
from tf_labelguard.pooling._counting import TokenSpool, binary, example_ids
from tf_labelguard.pooling._fit import SoftLabeller, fit
from tf_labelguard.pooling._release import (
    BATCH_CELLS,
    TOKEN,
    CountRelease,
    Header,
    damaged,
    read_document,
    write_document,
)
from tf_labelguard.pooling._tokens import find, token_columns

_LEAST_SUM_KL = 1e-9
_LABEL_FREE = "Which rows are pooled, and their groups, do not depend on the labels."
_ONE_ROW_EACH = "Without IDs, no example is in more than one of the rows that are pooled together."
_CHANGE_SHOWS = (
    "Rows are released anew if any of their labels has changed, so a partner who sees the same rows twice "
    "learns whether one has, though not which. first_label_stands=True, with IDs, hides that too."
)
_SEEDED = "seed= makes the noise predictable, so it protects nothing. Use it for tests only."


class _ReleaseSettings(NamedTuple):
    columns: list[str]
    sum_kl: float
    revision: int
    seed: int | None

    def made(self, release: CountRelease) -> bool:
        return all(getattr(release.header, name) == value for name, value in self._asdict().items())


class _NewRelease(NamedTuple):
    """A new release: its rows (None for all), its examples if they have IDs, and its charge."""

    chosen: np.ndarray | None
    examples: np.ndarray | None
    charge: float
    replaces: list[int]


class Pool:
    """All releases of pooled labels under one account.

    Args:
        folder: Where they are kept. Without one, they last as long as this object.
        charge: Called with a release's name and with how much it raises the sumKL of the most exposed
            example: before its noise is drawn, and again at every later use. It may raise to refuse.
    """

    def __init__(
        self, folder: str | os.PathLike[str] | None = None, charge: Callable[[str, float], None] | None = None
    ) -> None:
        if folder is None:
            folder = tempfile.mkdtemp(prefix="labelguard-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._folder, self._charge = Path(folder).absolute(), charge or (lambda name, sum_kl: None)

    def spent(self) -> float:
        """The sumKL of all releases, for the most exposed example."""
        with self._locked():
            return sum((release.header.charge for release in self._open()[1]), 0.0)

    def soft_labeller(
        self,
        batches: Iterable[tuple[Any, ...]],
        *,
        sum_kl: float,
        revision: int = 0,
        first_label_stands: bool = False,
        seed: int | None = None,
    ) -> SoftLabeller:
        """Releases what is new in `batches`, and fits to all releases of these groups.

        `batches` gives `(groups, labels)` or `(groups, labels, ids)`, and is read once. The rest is as for
        `pool_labels`.
        """
        if (sum_kl := _checks.number("sum_kl", sum_kl)) < _LEAST_SUM_KL:
            raise ValueError(f"sum_kl must be at least {_LEAST_SUM_KL:g}, but is {sum_kl!r}.")
        revision = _checks.count("revision", revision, least=0)
        if seed is not None:
            seed = _checks.count("seed", seed, least=0)
            warnings.warn(_SEEDED, stacklevel=2)
        with tempfile.TemporaryFile() as scratch:
            spool = TokenSpool(batches, scratch)
            if first_label_stands and not spool.has_ids:
                raise ValueError("first_label_stands needs ids, to know which rows were pooled before.")
            settings = _ReleaseSettings(spool.columns, sum_kl, revision, seed)
            with self._locked():
                name, releases = self._open()
                if spool.has_ids:
                    plan = _plan_by_id(spool, settings, releases, first_label_stands)
                else:
                    plan = _plan_as_a_whole(spool, settings, releases)
                if isinstance(plan, _NewRelease):
                    self._charge(f"{name}-{len(releases)}", plan.charge)
                    releases.append(self._release(spool, settings, plan, len(releases)))
                    write_document(self._folder / "pool.json", {"name": name, "releases": len(releases)})
        # Later releases are left out, so that a resumed run gets the soft labels that it began with.
        last = releases[-1] if isinstance(plan, _NewRelease) else plan
        alike = [
            release for release in releases[: last.number + 1] if release.header.columns == spool.columns
        ]
        replaced = {number for release in alike for number in release.header.replaces}
        applies = {
            _LABEL_FREE: True,
            _ONE_ROW_EACH: any(release.header.digests for release in releases),
            _CHANGE_SHOWS: not first_label_stands,
        }
        assumptions = tuple(text for text, holds in applies.items() if holds)
        return fit([release for release in alike if release.number not in replaced], assumptions)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            with (self._folder / ".lock").open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield
        except OSError as error:
            raise InputError(
                f"Cannot record pooled labels in {self._folder}: {error.strerror}. Mend that and run again, "
                "which spends nothing more."
            ) from None

    def _open(self) -> tuple[str, list[CountRelease]]:
        """The pool's name, and its releases, all charged. A crash may have left the last one unlisted."""
        index, stored = self._folder / "pool.json", len(list(self._folder.glob("[0-9]" * 6)))
        if not stored and not index.exists():
            write_document(index, {"name": f"pooled-{secrets.token_hex(8)}", "releases": 0})
            sync_folder(self._folder.parent)
        listed = read_document(index)
        releases = []
        for number in range(max(stored, listed["releases"])):
            if not (folder := self._folder / f"{number:06}").is_dir():
                raise damaged(folder)
            releases.append(CountRelease(folder))
            self._charge(f"{listed['name']}-{number}", releases[-1].header.charge)
        if stored > listed["releases"]:
            write_document(index, {**listed, "releases": stored})
        return listed["name"], releases

    def _release(
        self, spool: TokenSpool, settings: _ReleaseSettings, plan: _NewRelease, number: int
    ) -> CountRelease:
        draft = self._folder / "draft"
        shutil.rmtree(draft, ignore_errors=True)  # What a crash left was never used.
        draft.mkdir(0o700)
        vocabularies = spool.vocabularies(plan.chosen)
        sizes = [len(vocabulary) for vocabulary in vocabularies]
        tokens = np.empty(sum(sizes), TOKEN)
        tokens["token"] = np.concatenate(vocabularies)
        tokens["rows"], positives = spool.count(plan.chosen, vocabularies, draft / "rows")
        true_counts = np.split(positives, np.cumsum(sizes)[:-1])
        true_counts.append(true_counts[0].sum(keepdims=True))

        rows = int(tokens["rows"][: sizes[0]].sum())
        variances = _noise.variances(settings.sum_kl, _noise.column_weights(sizes, rows))
        seeded = None if settings.seed is None else np.random.default_rng([settings.seed, number, 0x9001])
        *noisy, total = (_noise.add_noise(*each, seeded) for each in zip(true_counts, variances, strict=True))
        tokens["noisy"] = np.concatenate(noisy)
        (draft / "tokens").write_bytes(tokens.data)
        if plan.examples is not None:
            (draft / "examples").write_bytes(plan.examples.data)
        header = Header(
            **settings._asdict(),
            rows=rows,
            sizes=sizes,
            variances=variances,
            noisy_total=int(total[0]),
            charge=plan.charge,
            replaces=plan.replaces,
            digests=None if spool.has_ids else spool.digests,
        )
        return CountRelease.seal(draft, header, self._folder / f"{number:06}")


def _plan_as_a_whole(
    spool: TokenSpool, settings: _ReleaseSettings, releases: list[CountRelease]
) -> _NewRelease | CountRelease:
    """Without IDs, rows that are not just those of a release may overlap any, so their charges add up.

    Returns what to release, or the release that holds these rows already.
    """
    same_rows = [
        each for each in releases if each.header.digests and each.header.digests[0] == spool.digests[0]
    ]
    same_settings = [each for each in same_rows if settings.made(each)]
    for release in same_settings:
        if release.header.digests == spool.digests:
            return release
    if same_settings:
        _warn_of_change()
    return _NewRelease(None, None, settings.sum_kl, [each.number for each in same_rows])


def _plan_by_id(
    spool: TokenSpool, settings: _ReleaseSettings, releases: list[CountRelease], first_label_stands: bool
) -> _NewRelease | CountRelease:
    """Releases the new IDs, or all rows if any differs from its last release.

    Releasing only the rows whose labels changed would name them. If nothing is to be released, returns
    the last release that holds some of the rows.
    """
    examples, positions = spool.examples()
    ids = np.ascontiguousarray(examples["id"])
    spent = np.zeros(len(ids))
    is_counted, is_relabelled = np.zeros((2, len(ids)), bool)
    covered, reused = [], []
    for release in releases:
        if release.header.digests:
            continue
        earlier = release.examples()
        places, is_here = find(ids, earlier["id"])
        places, earlier = places[is_here], earlier[is_here]
        spent[places] += release.header.sum_kl
        if is_here.all():
            covered.append(release.number)
        if is_here.any() and settings.made(release):
            is_counted[places] = examples["tokens"][places] == earlier["tokens"]
            is_relabelled[places] = examples["label"][places] != earlier["label"]
            reused.append(release)
    all_anew = bool(np.any((spent > 0) & ~is_counted))
    if not all_anew and not first_label_stands and is_relabelled.any():
        _warn_of_change()
        all_anew = True
    is_released = all_anew | (spent == 0)
    if not is_released.any():
        return reused[-1]
    chosen = np.zeros(spool.rows, bool)
    chosen[positions[is_released]] = True
    most_so_far = sum(release.header.charge for release in releases if not release.header.digests)
    charge = max(0.0, float(spent[is_released].max()) + settings.sum_kl - most_so_far)
    return _NewRelease(chosen, examples[is_released], charge, covered if all_anew else [])


def _warn_of_change() -> None:
    warnings.warn(f"Labels have changed, and sumKL is spent again. {_CHANGE_SHOWS}", stacklevel=4)


def pool_labels(
    groups: Any,
    labels: Any,
    *,
    sum_kl: float,
    ids: Any = None,
    revision: int = 0,
    first_label_stands: bool = False,
    seed: int | None = None,
    pool: Pool | None = None,
) -> np.ndarray:
    """Private soft labels, one float32 for each row, from noisy counts of the positives in each group.

    Args:
        groups: A dict of columns, or a [rows, columns] matrix, of numbers or text.
        labels: 0 or 1 for each row.
        sum_kl: The leak of one release. No attack passes AUC 0.731 at 0.758, or 0.60 at 0.128.
        ids: Each example's ID. Rows that were released before then cost nothing, and neither do new ones.
        revision: Raise it to count the same rows again, at a further `sum_kl`.
        first_label_stands: Whether a changed label is ignored. Otherwise all rows are released anew.
        seed: For tests only. It makes the noise predictable.
        pool: Holds the earlier releases. Without it, every call spends `sum_kl` again.
    """
    columns = token_columns(groups)
    rows, size = len(next(iter(columns.values()))), BATCH_CELLS // len(columns)
    values = binary(labels, rows)
    numbers = None if ids is None else example_ids(ids, rows)
    parts = [slice(start, start + size) for start in range(0, rows, size)]

    def groups_in(part: slice) -> dict[str, np.ndarray]:
        return {name: column[part] for name, column in columns.items()}

    labeller = (pool or Pool()).soft_labeller(
        ((groups_in(part), values[part], None if numbers is None else numbers[part]) for part in parts),
        sum_kl=sum_kl,
        revision=revision,
        first_label_stands=first_label_stands,
        seed=seed,
    )
    return np.concatenate([labeller(groups_in(part)) for part in parts])
