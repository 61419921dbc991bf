import gc
import json
import tracemalloc
import warnings

import keras
import numpy as np
import pytest
from monitor.loops import loop
from sklearn.metrics import roc_auc_score
from split import click_data, fit, received, split_model
from support import leaky_batch, norm_leak, run_python

import tf_labelguard as lg
from tf_labelguard.evaluate._blueprint import table_blueprint
from tf_labelguard.tabular import read_table

X, Y = click_data()
FIVE = [f"leak_auc/{name}" for name in (*lg.attacks.GRADIENT_ATTACKS, "embedding")]


@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"jit_compile": True}])
def test_it_scores_the_gradient_sent_and_names_the_clean_one_apart(options):
    model, monitor = split_model(lg.SumKLNoise(seed=0), **options), lg.LeakageMonitor()
    logs = fit(model, X, Y, callbacks=[monitor], validation_data=(X, Y)).history
    assert set(FIVE) <= logs.keys()
    assert not [name for name in logs if name.startswith("val_") and name != "val_loss"]
    assert logs["leak_auc/norm"] == [pytest.approx(norm_leak(received(model), Y), abs=1e-6)]
    assert logs["leak_auc/norm"][0] < 0.6 < 0.95 < logs["clean_auc/norm"][0]
    assert logs["guard/sum_kl"] == [pytest.approx(0.16, rel=1e-3)]
    assert logs["guard/noise_power"][0] > 1
    assert monitor.report.path == ("portable" if options.get("jit_compile") else "native")


@pytest.mark.long
@pytest.mark.parametrize("guard", [lg.LeakageTap, lg.MaxNormAlignment])
def test_it_joins_a_model_that_has_trained_and_leaves_no_trace(guard, tmp_path):
    model = split_model(guard(), wire=False, steps_per_execution=2)
    fit(model, X, Y, batch_size=128)
    monitor = lg.LeakageMonitor()
    logs = fit(model, X, Y, batch_size=128, epochs=2, callbacks=[monitor]).history
    assert (logs["leak_auc/norm"][-1] == logs["clean_auc/norm"][-1]) == (guard is lg.LeakageTap)
    assert (monitor.report.step, monitor.report.batches) == (16, 16)
    assert "leak_auc/norm" not in fit(model, X, Y).history
    model.export(tmp_path / "export", verbose=False)


def test_mixed_precision(mixed_precision):
    mixed_precision("mixed_float16")
    logs = fit(split_model(lg.LeakageTap()), X, Y, epochs=3, callbacks=[lg.LeakageMonitor()]).history
    assert logs["leak_auc/spectral"][-1] > 0.95


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_exact_ranks_at_any_scale_pooled_over_every_step(path, scale):
    monitor, step = loop(lg.LeakageTap(path=path), window=10**6)
    wins = pairs = 0
    for seed in range(4):
        g, y = leaky_batch(width=2, rate=0.45, seed=seed)
        g = (np.round(3 * g) * scale).astype(np.float32)
        step(g, y)
        pairs += y.sum() * (1 - y).sum()
        wins += y.sum() * (1 - y).sum() * roc_auc_score(y, np.linalg.norm(g.astype(float), axis=1))
    assert monitor.report.leaks["norm"].auc == pytest.approx(wins / pairs, abs=1e-6)


def test_one_class_empty_and_overflowed_batches_give_no_value(path):
    monitor, step = loop(lg.SumKLNoise(noise_floor=64, path=path), every=1)
    g, y = leaky_batch()
    for batch in ((g, 0 * y), (g[:0], y[:0]), (g * np.float32(np.inf), y)):
        scalars = step(*batch).scalars()
        assert not [name for name in scalars if "auc" in name]
        assert np.isfinite(list(scalars.values())).all()
    assert monitor.report.fallback_batches == 1


@pytest.mark.long
def test_random_scores_stay_in_the_band_and_never_trip_a_budget_at_a_rare_rate():
    monitor, step = loop(lg.LeakageTap(), every=1, budget=0.51, patience=1, on_breach="stop")
    rng = np.random.default_rng(0)
    for _ in range(200):
        step(rng.normal(size=(1024, 8)).astype("f"), (rng.random(1024) < 0.001).astype("f"))
    assert len(monitor.report.leaks) == 5
    for leak in monitor.report.leaks.values():
        assert leak.auc < leak.chance < 0.65


def test_the_budget_warns_calls_or_stops():
    g, y = leaky_batch()
    _, step = loop(lg.SumKLNoise(noise_floor=0, seed=0), every=1, budget=0.7)
    assert not step(g, y).over_budget
    with pytest.warns(RuntimeWarning, match="residual.*noise_floor"):
        assert step(g, y).over_budget
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step(g, y)

    breaches = []
    custom = {"first": lambda gradients, embeddings: gradients[:, 0]}
    options = {"every": 1, "budget": 0.7, "patience": 1}
    loop(lg.LeakageTap(), **options, custom=custom, budget_attacks=["first"], on_breach=breaches.append)[1](
        g, y
    )
    assert [(breach.attack, breach.auc > 0.95) for breach in breaches] == [("first", True)]

    with pytest.raises(lg.monitor.LeakBudgetExceeded, match="no guard"), pytest.warns(RuntimeWarning):
        loop(lg.LeakageTap(), **options, on_breach="stop")[1](g, y)


@pytest.mark.long
@pytest.mark.parametrize("floor", [0, None])
@pytest.mark.filterwarnings("ignore:Label leak over budget")
def test_on_the_bank_data_a_budget_stops_the_published_method_only(data_dir, floor):
    task = lg.evaluate.Task.of(read_table(data_dir / "bank-additional-full.csv.gz", drop=["duration"]), "y")
    split = task.split(0)
    blueprint = table_blueprint(lg.reference.WideAndDeep(), task, split)
    keras.utils.set_random_seed(0)
    model = blueprint.assemble(guard="sum-kl", noise_floor=floor, seed=0)
    model.compile("adam", keras.losses.BinaryCrossentropy(from_logits=True))
    features = [array[split.train] for array in blueprint.inputs.values()]
    monitor = lg.LeakageMonitor(budget=0.7, on_breach="stop")
    logs = fit(model, features, split.labels[split.train], epochs=3, callbacks=[monitor]).history
    print(f"floor {floor}: {monitor.report.step} steps, {monitor.report.scalars()}")
    if floor == 0:
        assert logs["leak_auc/residual"][-1] > 0.95
        assert (monitor.breach.attack, monitor.report.step <= 4) == ("residual", True)
    else:
        assert (monitor.breach, len(logs["loss"])) == (None, 3)


@pytest.mark.long
def test_memory_is_flat():
    _, step = loop(lg.SumKLNoise(), every=1)
    batch, held = leaky_batch(), []
    step(*batch)
    tracemalloc.start()
    for _ in range(2):
        for _ in range(100):
            step(*batch)
        gc.collect()
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 200_000  # Keeping each batch's scores would add 4 MB.


@pytest.mark.long
def test_counts_are_pooled_over_replicas():
    code = """
import tensorflow as tf, tf_labelguard as lg
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"])
tap = lg.LeakageTap()
monitor = lg.LeakageMonitor(every=1).attach(tap)
shards = [([1., 2, 3, 4], [0., 0, 1, 1]), ([1., 1], [0., 1]), ([], [])]
batch = strategy.experimental_distribute_values_from_function(
    lambda context: tuple(map(tf.constant, shards[context.replica_id_in_sync_group])))
def step(g, y):
    with tf.GradientTape() as tape:
        tape.watch(g)
        out = tap(g, labels=y)
    return tape.gradient(out, g, g)
tf.function(lambda: strategy.run(step, batch))()
print(monitor.step().leaks["norm"].auc)"""
    assert float(run_python(code)) == pytest.approx((4 + 0.5) / (4 + 1))


def test_set_ups_that_would_watch_nothing_are_refused():
    with pytest.raises(ValueError, match="LeakageTap"):
        fit(split_model(None), X, Y, callbacks=[lg.LeakageMonitor()])
    with pytest.raises(ValueError, match="with_labels"):
        fit(split_model(lg.MaxNormAlignment(), loss="mse"), X, Y, callbacks=[lg.LeakageMonitor()])
    with pytest.raises(RuntimeError, match="attach"):
        lg.LeakageMonitor(every=1).step()


@pytest.mark.parametrize(
    "bad",
    [
        {"every": 0},
        {"budget": 0.3},
        {"on_breach": "stop"},
        {"budget_attacks": ["probe"]},
        {"sinks": ["a.jsonl"]},
    ],
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        lg.LeakageMonitor(**bad)


def test_a_custom_loop_cannot_stop_label_dp_by_true_labels(key):
    guard = lg.LabelDP(epsilon=1, key_file=key)
    with pytest.raises(ValueError, match="true labels decide"):
        lg.LeakageMonitor(budget=0.7, on_breach="stop").attach(guard)
    assert not guard._runtime.observers


@pytest.mark.long
def test_replicas_read_the_same_rows_as_one_device_does():
    code = """
import json, sys, numpy as np, tensorflow as tf, tf_labelguard as lg
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 4)
for count in (1, 4):
    strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(count)])
    tap, rng = lg.LeakageTap(), np.random.default_rng(0)
    monitor = lg.LeakageMonitor(every=1).attach(tap)
    def step(g, y):
        with tf.GradientTape() as tape:
            tape.watch(g)
            out = tap(g, labels=y)
        return tape.gradient(out, g, g)
    run = tf.function(lambda batch: strategy.run(step, batch))
    for _ in range(20):
        y = (rng.random(256) < 0.03).astype("f")
        g = (rng.normal(size=(256, 4)) + 2 * y[:, None]).astype("f")
        run(strategy.experimental_distribute_values_from_function(lambda context: tuple(
            tf.constant(np.split(x, count)[context.replica_id_in_sync_group]) for x in (g, y))))
        monitor.step()
    print(json.dumps({name: leak.tpr_at_1pct_fpr for name, leak in monitor.report.leaks.items()}))"""
    one, several = map(json.loads, run_python(code).splitlines())
    assert several == pytest.approx(one)
    assert one["norm"] > 0.4


def test_a_norm_leak_that_changes_sides_does_not_cancel():
    monitor, step = loop(lg.LeakageTap())
    for seed in range(4):
        g, y = leaky_batch(seed=seed)
        step(g, 1 - y if seed % 2 else y)
    assert min(monitor.report.leaks["norm"].auc, monitor.report.clean_norm_auc) > 0.98


@pytest.mark.parametrize("jit", [False, True])
def test_a_wide_cut_is_attacked_at_a_bounded_width(jit, monkeypatch):
    sizes, eigh = [], np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: sizes.append(len(matrix)) or eigh(matrix))
    whole = {"whole": lambda gradients, _: gradients[:, 2047]}
    monitor, step = loop(lg.LeakageTap(), jit=jit, custom=whole)
    g, y = leaky_batch(256, 2048)
    for seed in range(12):
        noise = np.random.default_rng(seed).standard_normal(g.shape, "f")
        step(g + (1 - y)[:, None] * noise, y)
    assert monitor.report.leaks["residual"].auc > 0.99
    assert "whole" in monitor.report.leaks
    assert max(sizes) == 256


@pytest.mark.long
@pytest.mark.filterwarnings("error:The partner's embeddings look crafted")
def test_the_residual_attack_is_read_in_full_while_the_noise_changes_class(data_dir):
    table = read_table(data_dir / "online_shoppers_intention.csv.gz")
    rows = np.random.default_rng(5).permutation(table.rows)
    features = [name for name in table.columns if name != "Revenue"]
    x = lg.tabular.Encoder.fit(table, features, rows).transform(table).numeric[rows]
    keras.utils.set_random_seed(5)
    dense = [keras.layers.Dense(width, "relu") for width in (64, 32, 48)]
    model = keras.Sequential(
        [*dense[:2], lg.SumKLNoise(noise_floor=0, seed=2), dense[2], keras.layers.Dense(1)]
    )
    model.compile("adam", lg.with_labels(keras.losses.BinaryCrossentropy(from_logits=True)))
    y = lg.tabular.binary_labels(table, "Revenue").values[rows]
    logs = fit(model, x, y, batch_size=512, epochs=10, callbacks=[lg.LeakageMonitor()]).history
    assert logs["leak_auc/residual"][-1] > 0.97
