"""A comparison's figures as tables of text, for the terminal and the report alike."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from tf_labelguard.evaluate._results import Figure, Run
from tf_labelguard.tabular._table import printable

if TYPE_CHECKING:
    from tf_labelguard.evaluate._comparison import Comparison

_GUARDS_ACROSS = 6
_WIDTH = 80
MISSING = "-"


@dataclass(frozen=True)
class TextTable:
    """Headings may have two lines. The first column names the row."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    note: str = ""

    def __str__(self) -> str:
        split = [["", *heading.split("\n")][-2:] for heading in self.headings]
        lines = [line for line in (*zip(*split, strict=True), *self.rows) if any(line)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        body = (
            "  ".join([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])]) for line in lines
        )
        return "\n".join(filter(None, [self.title, *body, textwrap.fill(self.note, _WIDTH)]))


def _cell(figure: Figure | None, form: str = ".3f") -> str:
    return MISSING if figure is None else figure.text(form)


def _by_guard(
    title: str, comparison: "Comparison", columns: dict[str, Callable[[Run], str]], note: str = ""
) -> TextTable:
    """Columns with no figure at all are left out."""
    cells = {heading: [cell(run) for run in comparison.runs] for heading, cell in columns.items()}
    kept = {heading: column for heading, column in cells.items() if set(column) != {MISSING}}
    names = [run.spec.text for run in comparison.runs]
    return TextTable(
        title, ["guard", *kept], [list(row) for row in zip(names, *kept.values(), strict=True)], note
    )


def summary(comparison: "Comparison") -> TextTable:
    def mean(figure: Figure | None, form: str) -> str:
        return MISSING if figure is None else format(figure.mean, form)

    def bound(run: Run) -> str:
        judgement = comparison.judgement(run)
        return f"{'proven ' * judgement.proven}{judgement.bound:.3f}" if judgement else MISSING

    def status(run: Run) -> str:
        judgement = comparison.judgement(run)
        return (judgement.status if judgement else None) or MISSING

    def on_true_labels(run: Run) -> str:
        worst = None if comparison.settings.canary_share else run.worst()
        return mean(worst[1] if worst else None, ".2f")

    columns: dict[str, Callable[[Run], str]] = {
        "test\nAUC": lambda run: mean(run.utility("test_auc"), ".3f"),
        "worst\nattack": on_true_labels,
        "leak\nat most": bound,
        "limit": status,
        "shareable\nAUC": lambda run: mean(run.shareable_auc(), ".3f"),
        "gain\nkept": lambda run: mean(comparison.gain_kept(run), ".0%"),
        "calibration": lambda run: mean(run.utility("calibration"), ".2f"),
    }
    note = (
        "A leak of AUC 0.5 is chance, and 1 is every label. frozen sends no gradient, so it shows the floor "
        "of each figure."
    )
    return _by_guard("", comparison, columns, note)


def quality(comparison: "Comparison") -> TextTable:
    columns: dict[str, Callable[[Run], str]] = {
        "test AUC": lambda run: _cell(run.utility("test_auc")),
        "shareable\nAUC": lambda run: _cell(run.shareable_auc()),
        "gain kept": lambda run: _cell(comparison.gain_kept(run), ".0%"),
        "log-loss": lambda run: _cell(run.utility("log_loss"), ".4f"),
        "calibration": lambda run: _cell(run.utility("calibration"), ".2f"),
    }
    note = (
        "Test AUC is the served head's, and shareable AUC that of the model which the partner may keep. "
        "Gain kept is the share of the partner's contribution to AUC that survives. Calibration is the mean "
        "prediction over the true rate."
    )
    return _by_guard("Model quality", comparison, columns, note)


def leaks(comparison: "Comparison") -> TextTable:
    def worst(run: Run, canaries: bool, informed: bool = True) -> str:
        found = run.worst(canaries=canaries, informed=informed)
        return _cell(found[1] if found else None, ".2f")

    def largest(run: Run, field: str, form: str) -> str:
        figures = run.leaks(canaries=True, field=field).values()
        return format(max(figure.mean for figure in figures), form) if figures else MISSING

    def basis(run: Run) -> str:
        judgement = comparison.judgement(run)
        return printable(judgement.basis) if judgement else MISSING

    columns: dict[str, Callable[[Run], str]] = {
        "bound\nset by": basis,
        "worst on\ncanaries": lambda run: worst(run, True),
        "without\nour head": lambda run: worst(run, True, informed=False),
        "worst on\ntrue labels": lambda run: worst(run, False),
        "found at\n1%": lambda run: largest(run, "tpr_at_1pct_fpr", ".0%"),
        "found at\n0.1%": lambda run: largest(run, "tpr_at_0_1pct_fpr", ".0%"),
        "epsilon\nat least": lambda run: largest(run, "epsilon_lower", ".2f"),
    }
    note = (
        "Canaries are labels replaced by random draws: no feature predicts them, so whatever an attack finds "
        "there came through training. Found is the share of positive canaries at that rate of false "
        "positives. A low figure shows that these attacks fail, not that all do."
    )
    return _by_guard(
        "The strongest attacks", comparison, columns, note * bool(comparison.settings.canary_share)
    )


def own_features(runs: Sequence[Run]) -> TextTable:
    found = [run.feature_leaks() for run in runs]
    rows = []
    for name in dict.fromkeys(name for table in found for name in table):
        cells = []
        for table in found:
            gains = [each.gain for each in table.get(name, [])]
            cells.append(f"{np.mean(gains):+.2f}" if gains else MISSING)
        rows.append([printable(name), *cells])
    note = (
        "What the gradients add to the AUC at which the partner reads each feature from its embeddings. "
        "(the label) is the true label of canaries, which only our own features can have carried."
    )
    return TextTable("Our own features", guard_headings("feature", runs), rows, note)


def attack_names(runs: Sequence[Run], *, canaries: bool) -> list[str]:
    return list(dict.fromkeys(name for run in runs for name in run.leaks(canaries=canaries)))


def _attacks(runs: Sequence[Run], *, canaries: bool) -> TextTable:
    found = [run.leaks(canaries=canaries) for run in runs]
    rows = [
        [name, *(f"{table[name].mean:.2f}" if name in table else MISSING for table in found)]
        for name in attack_names(runs, canaries=canaries)
    ]
    title = f"Leak AUC on {'canaries' if canaries else 'true labels'}"
    return TextTable(title, guard_headings("attack", runs), rows)


def details(comparison: "Comparison") -> Iterator[TextTable]:
    """Wide tables come in parts, to fit a terminal."""
    runs = comparison.runs
    parts = [runs[start : start + _GUARDS_ACROSS] for start in range(0, len(runs), _GUARDS_ACROSS)]
    tables = [_attacks(part, canaries=canaries) for canaries in (True, False) for part in parts]
    tables += [*map(own_features, parts), leaks(comparison), quality(comparison)]
    return (table for table in tables if table.rows)


def guard_headings(first: str, runs: Sequence[Run]) -> list[str]:
    return [first, *(run.spec.text.replace(":", "\n") for run in runs)]
