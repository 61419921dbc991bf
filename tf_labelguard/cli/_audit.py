"""`labelguard audit`: what a model or its traffic gives away."""

import argparse
from typing import TYPE_CHECKING

from tf_labelguard._base._files import check_writable, write_json
from tf_labelguard.cli import _audit_inference
from tf_labelguard.cli._arguments import Commands

if TYPE_CHECKING:
    from tf_labelguard.audits._gradients import GradientAudit


def register(commands: Commands) -> None:
    parser = commands.add_parser("audit", help="measure what a model or its gradients give away")
    audits = parser.add_subparsers(title="audits", metavar="AUDIT", required=True)

    gradients = audits.add_parser(
        "gradients",
        help="attack cut-layer gradients dumped from any framework",
        description="Runs every label attack that the file's arrays allow.",
    )
    gradients.add_argument(
        "file",
        metavar="FILE.npz",
        help="gradients, labels; optionally clean, embeddings, ids, canaries, if_negative, if_positive",
    )
    gradients.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help="rows in one training step (default: the file is one step)",
    )
    gradients.add_argument("--json", metavar="PATH", help="also write the result as JSON")
    _audit_inference.add_limit(gradients)
    gradients.set_defaults(run=_run_gradients)
    _audit_inference.register(audits)


def _run_gradients(arguments: argparse.Namespace) -> None:
    from tf_labelguard.audits._gradients import audit_gradients

    if arguments.json is not None:
        check_writable(arguments.json, source=arguments.file)
    audit = audit_gradients(arguments.file, batch_size=arguments.batch_size)
    if arguments.json is not None:
        write_json(arguments.json, audit.document())
    _print_gradients(audit)
    _audit_inference.enforce_limit(audit.leaks[audit.worst].auc, arguments)


def _print_gradients(audit: "GradientAudit") -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    scored = "the canaries among " if audit.on_canaries else ""
    table = Table("Attack", title=f"Label leak on {scored}{audit.rows:,} rows", box=box.HORIZONTALS)
    for heading in ("AUC", "TPR at\n1% FPR", "TPR at\n0.1% FPR", "Chance\nup to", "Positives"):
        table.add_column(heading, justify="right")
    groups = {
        "From gradients": audit.from_gradients,
        "From embeddings alone": audit.from_embeddings,
        "Worst case": audit.informed,
    }
    for heading, names in groups.items():
        if names:
            table.add_row(heading, style="bold")
        for name in names:
            leak = audit.leaks[name]
            values = (leak.auc, leak.tpr_at_1pct_fpr, leak.tpr_at_0_1pct_fpr, leak.chance)
            figures = (f"{value:.3f}" for value in values)
            table.add_row(f"  {name}", *figures, f"{leak.positives:,}", end_section=name == names[-1])

    console = Console(markup=False, highlight=False, emoji=False)
    console.print(table)
    worst = audit.leaks[audit.worst]
    verdict = "above" if worst.auc > worst.chance else "within"
    console.print(
        f"The strongest attack on gradients is {audit.worst}: AUC {worst.auc:.3f}, {verdict} chance."
    )
    if not audit.on_canaries:
        console.print("Without canaries, the figures include what features predict anyway.")
    elif audit.epsilon_lower:
        console.print(f"With 95% confidence, epsilon is at least {audit.epsilon_lower:.2f}.")
    if audit.absent:
        console.print(
            f"Not run: {', '.join(f'{name} (needs {lack})' for name, lack in audit.absent.items())}."
        )
    if audit.skipped_batches:
        console.print(f"Batches skipped for NaN or infinity: {audit.skipped_batches:,}.")
    if audit.ignored:
        console.print(f"Arrays not used: {', '.join(map(ascii, audit.ignored))}.")
