import os
import subprocess

import pytest
from support import TESTS

pytestmark = pytest.mark.long


@pytest.mark.parametrize(("sanitizers", "rounds"), [("address,undefined", 400), ("thread", 48)])
def test_the_core_is_clean_on_hostile_batches(tmp_path, sanitizers, rounds):
    sources = [*(TESTS.parent / "cc_ops/core").glob("*.cc"), TESTS / "core/fuzz.cc"]
    flags = ["-std=c++17", "-O1", "-g1", "-pthread", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    program = tmp_path / "fuzz"
    subprocess.run(
        [os.environ.get("CXX", "c++"), *flags, f"-I{TESTS.parent}", *sources, "-o", program], check=True
    )
    done = subprocess.run([program, str(rounds)], capture_output=True, text=True, timeout=900)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{rounds} rounds\n", "")
    if "address" in sanitizers:
        short = subprocess.run([program, "4", "overrun"], capture_output=True, text=True, timeout=900)
        assert "heap-buffer-overflow" in short.stderr
