import json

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
for make in (lambda: lg.SumKLNoise(noise_floor=64), lg.MaxNormAlignment):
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
