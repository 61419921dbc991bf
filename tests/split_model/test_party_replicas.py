import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import TESTS, run_python


@pytest.mark.long
def test_one_replica_and_four_solve_the_same_noise_for_one_global_batch():
    code = """
import json, numpy as np, tensorflow as tf, tf_labelguard as lg
from support import leaky_batch
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4)
g, y = leaky_batch(2000)
order = np.argsort(y)  # Two replicas get no positive, and one gets no row.
shards = [(g[rows], y[rows]) for rows in np.split(order, [500, 1000, 1000])]
strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(4)])
batch = strategy.experimental_distribute_values_from_function(
    lambda context: tuple(map(tf.constant, shards[context.replica_id_in_sync_group])))
for make in (lg.SumKLNoise, lg.MaxNormAlignment):
    def send(guard, g, y):
        with tf.GradientTape() as tape:
            tape.watch(g)
            out = guard(g, labels=y)
        return tape.gradient(out, g, g) - g
    alone, spread = make(), make()
    whole = send(alone, tf.constant(g), tf.constant(y)).numpy()
    noise = tf.function(lambda: strategy.run(lambda g, y: send(spread, g, y), batch))().values
    memories = [[c.read().numpy().tolist() for c in each._runtime.cells.values()] for each in (alone, spread)]
    spreads = [float(np.std(part)) for part in (whole[order[:1000]], *noise[:2])]
    print(json.dumps([*memories, spreads, np.corrcoef(noise[0][:, 0], noise[1][:, 0])[0, 1]]))"""
    lines = run_python(code, PYTHONPATH=str(TESTS)).splitlines()
    assert len(lines) == 2
    for (alone,), replicas, spreads, correlation in map(json.loads, lines):
        # The memory holds all that the solver is given: class statistics, or the target length.
        np.testing.assert_allclose(replicas, [alone] * 4, rtol=1e-4, atol=1e-7)
        np.testing.assert_allclose(spreads, spreads[0], rtol=0.25)
        assert abs(correlation) < 0.25


@pytest.mark.long
@pytest.mark.parametrize("guard", ["sum-kl", "label-dp"])
@pytest.mark.parametrize("tasks", [["worker", "worker"], ["chief", "worker", "ps"]], ids=["mirrored", "ps"])
def test_real_worker_processes(tasks, guard, tmp_path):
    """TensorFlow's servers listen on every interface, so they run where loopback is the only one."""
    isolated = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs a network namespace, which unshare cannot make here")
    launcher = f"""
import fcntl, json, os, socket, struct, subprocess, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # Brings loopback up.
tasks, cluster, started = {tasks!r}, {{}}, []
for port, kind in enumerate(tasks, 7000):
    cluster.setdefault(kind, []).append(f"127.0.0.1:{{port}}")
for place, kind in enumerate(tasks):
    config = json.dumps({{"cluster": cluster, "task": {{"type": kind, "index": tasks[:place].count(kind)}}}})
    command = [sys.executable, {str(TESTS.parent / "examples" / "distributed.py")!r}, {guard!r}]
    started.append(subprocess.Popen(command, env={{**os.environ, "TF_CONFIG": config}}))
sys.exit(any(process.wait() for process in started[: 1 if "ps" in tasks else 2]))"""
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [*isolated, sys.executable, "-c", launcher]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr[-3000:]
    # Synchronous workers report the same pooled figures, and their newlines may interleave.
    pattern = r"loss ([\d.]+) batches (\d+) norm ([\d.]+)"
    assert not re.sub(pattern, "", done.stdout).strip()
    (figures,) = set(re.findall(pattern, done.stdout))
    loss, batches, norm = map(float, figures)
    assert loss < 0.4  # A constant prediction has 0.62, and five steps reach about 0.55.
    assert batches == (100 if "ps" in tasks else 200)
    assert norm < 0.6 if guard == "sum-kl" else norm < 0.85
