"""Progress and tables for `labelguard evaluate`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from tf_labelguard.attacks import ATTACKS, GRADIENT_ATTACKS
from tf_labelguard.evaluate._guard_specs import GuardSpec
from tf_labelguard.evaluate._results import Comparison, Figure, Run

_FIRST_FIVE = (*GRADIENT_ATTACKS, "embedding")


@contextlib.contextmanager
def progress_bars(guards: Sequence[GuardSpec]) -> Iterator[Callable[[GuardSpec, float], None]]:
    """Bars on a terminal; in a log, one line as each guard starts."""
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bars = {spec: progress.add_task(spec.name, total=1, start=False) for spec in guards}
        current = None

        def advance(spec: GuardSpec, share: float) -> None:
            nonlocal current
            if spec != current:
                current = spec
                progress.start_task(bars[spec])
                if not console.is_terminal:
                    console.print(f"Training with {spec.text}")
            progress.advance(bars[spec], share)

        yield advance


def _cell(figure: Figure | None, form: str = ".3f") -> str:
    return "-" if figure is None else figure.text(form).replace(" ± ", "\n±")


def _table(title: str, headings: Sequence[str], runs: list[Run], cells: Callable[[Run], list[str]]) -> Table:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, padding=0, show_edge=False)
    table.add_column("guard", no_wrap=True)
    for heading in headings:
        table.add_column(heading, justify="right", no_wrap=True)
    for run in runs:
        table.add_row(run.spec.text, *cells(run))
    return table


def _tables(comparison: Comparison) -> Iterator[Table]:
    def leaks(run: Run, names: Sequence[str], canaries: bool = False) -> list[str]:
        figures = run.leaks(canaries=canaries)
        return [_cell(figures.get(name), ".2f") for name in names]

    def main(run: Run) -> list[str]:
        utility = [_cell(run.utility(name)) for name in ("test_auc", "log_loss", "calibration")]
        return [*utility, _cell(comparison.gain_kept(run), ".0%"), *leaks(run, _FIRST_FIVE)]

    def canaries(run: Run) -> list[str]:
        (name, worst), (_, true) = (run.worst(canaries=on) or ("-", None) for on in (True, False))
        chance = run.leaks(canaries=True, field="chance").get(name)
        informed = leaks(run, ["informed"], canaries=True)
        return [
            name,
            _cell(worst, ".2f"),
            f"{chance.mean:.2f}" if chance else "-",
            _cell(true, ".2f"),
            *informed,
        ]

    headings = ["test\nAUC", "log-\nloss", "calib-\nration", "gain\nkept", *_FIRST_FIVE]
    yield _table("Model quality, and leak AUC on the gradient sent", headings, comparison.runs, main)
    further = [name for name in ATTACKS if name not in _FIRST_FIVE]
    yield _table("Further attacks", further, comparison.runs, lambda run: leaks(run, further))
    if comparison.settings.canary_share:
        headings = ["worst\nattack", "its\nAUC", "chance\nup to", "worst on\ntrue labels", "informed"]
        yield _table("On canaries: what only the training gave away", headings, comparison.runs, canaries)


def show(comparison: Comparison) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    settings, tables = comparison.settings, list(_tables(comparison))
    source = comparison.source if comparison.source.isprintable() else ascii(comparison.source)
    console.print(
        f"{source}: {comparison.rows:,} rows, {comparison.positives / comparison.rows:.1%} positive. "
        f"Epochs: {settings.epochs}, seeds: {len(settings.seeds)}.",
        style="bold",
    )
    if comparison.synthetic:
        console.print("The data is generated. Name a FILE and its --label to measure your own.")
    for table in tables:
        console.print()
        # At its natural width: a narrow terminal may wrap a line, but no figure is cut short.
        table.width = console.measure(table, options=console.options.update_width(1000)).maximum
        console.print(table, crop=False)
    console.print(
        "\nLeak AUC 0.5 is chance and 1 is every label. embedding and completion use no gradient: they show "
        "what the partner's features predict. informed is the worst case, a partner who knows your head.\n",
        style="dim",
    )
    console.print(comparison.verdict(), style="bold")
