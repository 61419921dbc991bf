"""Progress and tables for `labelguard evaluate`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.progress import Progress

from tf_labelguard.evaluate import Comparison
from tf_labelguard.guards import GuardSpec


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


def show(comparison: Comparison, *, details: bool) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"{comparison.source}: {comparison.description()}", style="bold")
    if comparison.synthetic:
        console.print("The data is generated. Name a FILE and its --label to measure your own.")
    for table in comparison.tables(details=details):
        # At its natural width: a narrow terminal may wrap a line, but no figure is cut short.
        console.print(f"\n{table}", soft_wrap=True)
    if not details:
        console.print("--details or --report shows every attack.", style="dim")
    choice, *cautions = comparison.verdict_sentences()
    console.print(f"\n{choice}", style="bold")
    for sentence in cautions:
        console.print(sentence)
