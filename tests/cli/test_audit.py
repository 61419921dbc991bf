import json
import subprocess
import sys

import numpy as np
import pytest
from attacks.stand_ins import World, sum_kl

from tf_labelguard.cli import main


@pytest.fixture
def dump(tmp_path):
    world = World(canary_share=0.3)
    rows = world.draw(4096)
    sent = sum_kl(0)(rows, world.rng)
    sent[-1] = np.inf
    np.savez(tmp_path / "dump.npz", gradients=sent, **rows, **{"[/notes]": np.zeros(1)})
    return str(tmp_path / "dump.npz")


def test_table_and_json(dump, tmp_path, capsys):
    assert (
        main(["audit", "gradients", dump, "--batch-size", "512", "--json", str(tmp_path / "out.json")]) == 0
    )
    result = json.loads((tmp_path / "out.json").read_text())
    assert (result["format"], result["attack"], result["skipped_batches"]) == (1, "residual", 1)
    assert result["auc"] == result["leak_auc"]["residual"] == result["attacks"]["residual"]["auc"] > 0.99
    printed = " ".join(capsys.readouterr().out.split())
    order = ["canaries", "residual", "From embeddings alone", "completion", "Worst case", "informed"]
    assert sorted(order, key=printed.index) == order
    for note in ("accumulated (needs ids)", "NaN or infinity: 1", "not used: '[/notes]'"):
        assert note in printed


@pytest.mark.parametrize(
    ("options", "message"), [(["--batch-size", "0"], "batch size"), (["--json", "."], "folder"), ([], "NaN")]
)
def test_bad_input_exits_2_with_one_line(dump, options, message, capsys):
    assert main(["audit", "gradients", dump, *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_input_is_not_overwritten(dump, capsys):
    assert main(["audit", "gradients", dump, "--json", dump]) == 2
    assert "overwritten" in capsys.readouterr().err


def test_tensorflow_is_not_imported(dump):
    script = (
        "import sys; from tf_labelguard.cli import main; import tf_labelguard.attacks\n"
        "assert 'sklearn' not in sys.modules\n"
        "sys.exit(main(sys.argv[1:]) or 'tensorflow' in sys.modules)"
    )
    command = [sys.executable, "-c", script, "audit", "gradients", dump, "--batch-size", "512"]
    assert subprocess.run(command, capture_output=True, check=False).returncode == 0
