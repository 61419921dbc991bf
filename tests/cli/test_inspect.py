import json
import subprocess
import sys
from pathlib import Path

import pytest

from tf_labelguard.cli import main
from tf_labelguard.cli._table_options import comma_list

TEXT = "user_id,age,day,note,y\n1,30,2024-01-01,a,no\n2,41,2024-01-02,b,yes\n1,,2024-01-03,c,no\n"


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "clicks.csv"
    path.write_text(TEXT)
    return path


def test_summary_and_json(file, tmp_path, capsys):
    output = tmp_path / "out.json"
    assert main(["inspect", str(file), "--label", "y", "--drop", "note", "--json", str(output)]) == 0
    result = json.loads(output.read_text())
    assert (result["format"], result["rows"], result["positives"]) == (1, 3, 1)
    assert result["columns"] == {"user_id": "categorical", "age": "numeric", "day": "time"}
    assert "3 rows, 1 positive" in capsys.readouterr().out


def test_file_contents_are_not_markup_or_escapes(file, capsys):
    file.write_text("[/bold],\x1b[2Jx,:smile:,y\n1,2,3,[red]a\n4,5,6,b\n")
    assert main(["inspect", str(file), "--label", "y", "--positive", "[red]a"]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("[/bold]", r"\x1b[2Jx", ":smile:", "[red]a"))
    assert main(["inspect", str(file), "--label", "z"]) == 2
    assert "\x1b[2J" not in shown + capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--label COL"),
        (["--label", "Y"], "Did you mean 'y'"),
        (["--label", "note"], "--positive"),
        (["--label", "y", "--drop", "y"], "--drop removes"),
        (["--label", "y", "--columns", "x,y"], "2 names"),
    ],
)
def test_bad_options_exit_2_with_one_line(file, capsys, options, message):
    assert main(["inspect", str(file), *options]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out


def test_json_never_replaces_the_input(file, tmp_path, capsys):
    link = tmp_path / "link.json"
    link.symlink_to(file)
    assert main(["inspect", str(file), "--label", "y", "--json", str(link)]) == 2
    assert "is the input file" in capsys.readouterr().err and file.read_text() == TEXT


def test_reads_a_pipe_without_importing_tensorflow():
    script = (
        "import sys; from tf_labelguard.cli import main;"
        "assert main(['inspect', '/dev/stdin', '--label', 'y']) == 0;"
        "assert not {'tensorflow', 'keras'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], input=TEXT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_comma_list():
    assert comma_list('a, b c,"d,e",') == ["a", "b c", "d,e"]
    assert comma_list("") == []


def test_the_json_keeps_what_format_1_had(tmp_path):
    stored = Path(__file__).parents[1] / "stored"
    output = tmp_path / "out.json"
    assert main(["inspect", str(stored / "inspect_format_1.csv"), "--label=y", f"--json={output}"]) == 0
    frozen = json.loads((stored / "inspect_format_1.json").read_text())
    assert {name: json.loads(output.read_text())[name] for name in frozen} == frozen


def test_a_column_that_gives_the_label_away_is_named(file, tmp_path, capsys):
    file.write_text(
        "site,paid,y\n" + "".join(f"s{i % 7},{'' if i % 9 else i},{i % 9 == 0}\n" for i in range(300))
    )
    assert main(["inspect", str(file), "--label=y", f"--json={tmp_path / 'out.json'}"]) == 0
    assert json.loads((tmp_path / "out.json").read_text())["giveaways"] == ["paid"]
    assert "'paid' gives the label away" in capsys.readouterr().out
