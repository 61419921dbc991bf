"""Protected models over several replicas, and over real worker processes."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import TESTS, norm_leak, run_python

from tf_labelguard.pooling import bounds

EPSILON = {"sum-kl": None, "label-dp": 1.0, "pooled": bounds(0.758).epsilon}
# A proof allows 0.731, and the standard error is 0.007.
MOST_LEAK = {"sum-kl": 0.6, "label-dp": 0.78, "pooled": 0.78}
# Runs the example with a tap on the partner's table. It is a stock op, since a parameter server's worker
# runs the chief's graph.
TAPPED_EXAMPLE = f"""
import runpy, keras, numpy as np, tensorflow as tf
look_up = keras.layers.Embedding.call

def backward(gradient):
    numbers = tf.strings.as_string(tf.reshape(gradient, [-1]), scientific=True)
    line = tf.strings.reduce_join(numbers, separator=" ")
    with tf.control_dependencies([tf.raw_ops.PrintV2(input=line, output_stream="file://received.txt")]):
        return tf.identity(gradient)

tap = tf.custom_gradient(lambda cut: (tf.identity(cut), backward))
keras.layers.Embedding.call = lambda self, inputs: tap(look_up(self, inputs))
keras.utils.set_random_seed(0)
made = runpy.run_path({str(TESTS.parent / "examples" / "distributed.py")!r})
np.save("rows.npy", [made["ads"], made["labels"]])"""


@pytest.mark.long
def test_replicas_send_what_one_would_and_all_stop_at_a_refusal(tmp_path):
    code = f"""
import tensorflow as tf
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2)
import numpy as np, pytest
from reports import tapped_model
rows = np.arange(512)
x = {{"row": rows, "id": np.char.add("order-", rows.astype(str)), "user": rows // 2, "ad": rows % 4}}
y = rows % 4 == 0
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
for name, options in enumerate([{{"users": "user"}}, {{"guard": "pooled", "groups": "ad"}}]):
    options["key_file"] = f"{tmp_path}/{{name}}.key"
    with strategy.scope():
        spread, spread_tap = tapped_model(**options)
    spread.fit(x, y, batch_size=128, verbose=0)
    alone, tap = tapped_model(**options)
    alone.fit(x, ~y, batch_size=128, verbose=0)
    sent = tap.received(512)
    np.testing.assert_allclose(2 * spread_tap.received(512), sent, atol=1e-5)
    print(np.count_nonzero(sent))
with strategy.scope():
    dearer, tap = tapped_model(key_file=f"{tmp_path}/0.key", users="user", revision=1)
with pytest.raises(ValueError, match="max_epsilon"):
    dearer.fit(x, y, batch_size=128, verbose=0)
print(np.count_nonzero(tap.received(512)))"""
    assert run_python(code, PYTHONPATH=f"{TESTS}:{TESTS.parent}").split() == ["256", "512", "0"]


def run_cluster(tasks, guard, folder):
    """What the example printed, and the norm attack's AUC on what each worker's partner received.

    TensorFlow's servers listen on every interface, so they run where loopback is the only one.
    """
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
    command = [sys.executable, "-c", {TAPPED_EXAMPLE!r}, {guard!r}]
    os.mkdir(str(place))
    started.append(subprocess.Popen(command, cwd=str(place), env={{**os.environ, "TF_CONFIG": config}}))
sys.exit(any(process.wait() for process in started[: 1 if "ps" in tasks else 2]))"""
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    command = [*isolated, sys.executable, "-c", launcher]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr[-3000:]
    rows, taps, leaks = np.load(folder / "0" / "rows.npy"), sorted(folder.glob("*/received.txt")), []
    assert len(taps) == tasks.count("worker")
    for place, tap in enumerate(taps):
        ads, labels = rows[:, place :: len(taps)]
        are_alike = ads < 15  # These ads have one rate, so no feature predicts their labels.
        leaks.append(norm_leak(np.loadtxt(tap).reshape(len(ads), -1)[are_alike], labels[are_alike]))
    return done.stdout, leaks


@pytest.mark.long
@pytest.mark.parametrize("guard", EPSILON)
@pytest.mark.parametrize("tasks", [["worker", "worker"], ["chief", "worker", "ps"]], ids=["mirrored", "ps"])
def test_real_worker_processes(tasks, guard, tmp_path):
    printed, leaks = run_cluster(tasks, guard, tmp_path)
    assert max(leaks) < MOST_LEAK[guard]
    # Synchronous workers report the same figures, and their newlines may interleave.
    ((loss, batches, epsilon),) = set(
        re.findall(r"loss ([\d.]+) batches (\d+) epsilon (None|[\d.]+)", printed)
    )
    assert float(loss) < 0.4  # A constant prediction has 0.57.
    assert (int(batches), epsilon) == (60 if "ps" in tasks else 120, str(EPSILON[guard]))
    assert [key.parent.name for key in tmp_path.glob("*/labels.key")] == ([] if guard == "sum-kl" else ["0"])


@pytest.mark.long
def test_the_leak_check_of_real_workers_fails_with_no_guard(tmp_path):
    assert min(run_cluster(["worker", "worker"], "none", tmp_path)[1]) > max(MOST_LEAK.values())
