"""Runs benchmarks, and writes the tables that they print into the manual: `publish.py [WORD]...`.

A table stands between `<!-- output of benchmarks/NAME.py ARGUMENTS -->` and `<!-- end -->`. With words,
only the commands that hold one of them are run.
"""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TABLE = re.compile(r"(<!-- output of (benchmarks/[^\n]*) -->\n).*?(<!-- end -->)", re.DOTALL)


def table_of(command: str) -> str:
    printed = subprocess.check_output([sys.executable, *command.split()], cwd=ROOT, text=True)
    print(printed, flush=True)
    return "".join(line for line in printed.splitlines(keepends=True) if line.startswith("|"))


def replace(page: Path, command: str, table: str) -> None:
    def filled(found: re.Match[str]) -> str:
        return f"{found[1]}\n{table}\n{found[3]}" if found[2] == command else found[0]

    draft = page.with_suffix(".draft")
    draft.write_text(TABLE.sub(filled, page.read_text()))
    draft.replace(page)


if __name__ == "__main__":
    for page in sorted(ROOT.glob("docs/*.md")):
        for _, command, _ in TABLE.findall(page.read_text()):
            if any(word in command for word in sys.argv[1:] or [""]):
                replace(page, command, table_of(command))
