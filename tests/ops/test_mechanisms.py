"""One suite for both paths."""

import numpy as np
import pytest
import tensorflow as tf
from scipy import stats
from sklearn.metrics import roc_auc_score
from support import leaky_batch, norm_leak, reached, reference_cases

import tf_labelguard as lg
from tf_labelguard.ops._solver import Problem

GUARDS = {"sum-kl": lg.ops.sum_kl_noise, "max-norm": lg.ops.max_norm_noise}
each_guard = pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)


@pytest.mark.parametrize("jit", [False, True])
def test_portable_solver_on_the_reference_cases(jit):
    @tf.function(jit_compile=jit, autograph=False)
    def solve(variance, dim, gap_sq, rate, target, power):
        problem = Problem(variance, dim, gap_sq, rate)
        return problem.for_sum_kl(target), problem.for_power(power)

    for case, least in reference_cases():
        u, v, *rest = case.values()
        s, fixed = solve(*(tf.constant(x, tf.float64) for x in ([u, v], *rest, least)))
        sum_kl, power = reached(case, *np.stack([s.along, s.across], 1).ravel())
        assert sum_kl <= case["sum_kl"] * (1 + 1e-6)
        assert power == pytest.approx(least, rel=1e-3, abs=0)
        assert not least or float(fixed.sum_kl) == pytest.approx(case["sum_kl"], rel=1e-3)


@pytest.mark.parametrize("floor", [0, 4])
@pytest.mark.parametrize("strength", [{"sum_kl": 0.16}, {"error_bound": 0.4}, {"power_scale": 3}])
def test_noise_has_the_solved_law(path, floor, strength):
    g, y = leaky_batch(200_000, 8)
    noise = lg.ops.sum_kl_noise(g, y, **strength, noise_floor=floor, seed=0, path=path).numpy() - g
    classes = [g[y == k].astype(np.float64) for k in (0, 1)]
    u, v = (rows.var(0).mean() for rows in classes)
    gap, extra = classes[1].mean(0) - classes[0].mean(0), floor * max(u, v)
    s = lg.solve_sum_kl(
        negative_variance=u + extra,
        positive_variance=v + extra,
        dim=8,
        mean_gap_sq=gap @ gap,
        positive_rate=float(y.mean()),
        **({"power": 3 * gap @ gap} if "power_scale" in strength else {"sum_kl": 0.16}),
    )
    basis = np.linalg.qr(np.column_stack([gap, np.eye(8)]))[0]
    for k, along, across in (
        (0, s.negative_along, s.negative_across),
        (1, s.positive_along, s.positive_across),
    ):
        z, variances = noise[y == k] @ basis, np.array([along] + 7 * [across]) + extra
        assert np.abs(z[:, variances == 0]).max(initial=0) < 1e-4
        z = z[:, variances > 0] / np.sqrt(variances[variances > 0])
        np.testing.assert_allclose(z.mean(0), 0, atol=0.02)
        np.testing.assert_allclose(z.T @ z / len(z), np.eye(z.shape[1]), atol=0.03)
        assert stats.kstest(z.ravel(), "norm").pvalue > 1e-4


def test_noise_is_gaussian_into_the_tails(path):
    g, y = leaky_batch(65_536, 128)
    noise = (lg.ops.sum_kl_noise(g, y, noise_floor=1e6, seed=0, path=path).numpy() - g).astype(np.float64)
    z = noise / noise.std()
    for sigmas in (3, 4, 4.5):
        expected = 2 * z.size * stats.norm.sf(sigmas)
        assert abs((np.abs(z) > sigmas).sum() - expected) < 4 * np.sqrt(expected)


@pytest.mark.parametrize("algorithm", [5, 6, "5 on lengths"])
def test_max_norm_has_the_reports_law(path, algorithm):
    g, y = leaky_batch(50_000, 4)
    p = np.random.default_rng(1).uniform(0.1, 0.9, len(y)).astype(np.float32)
    size = np.abs(p - y.astype(float)) if algorithm == 5 else np.linalg.norm(g.astype(float), axis=1)
    variance = np.maximum((size if algorithm == 6 else size[y == 1]).max() ** 2 / size**2 - 1, 0)
    options = {} if algorithm == 6 else {"align": "positives", "predictions": p if algorithm == 5 else None}
    sent = lg.ops.max_norm_noise(g, y, **options, seed=0, path=path).numpy()
    factor = (sent * g).sum(1) / (g * g).sum(1)
    np.testing.assert_allclose(sent, factor[:, None] * g, atol=1e-4)
    np.testing.assert_array_equal(sent[variance == 0], g[variance == 0])
    noisy = variance > 1e-4
    assert stats.kstest((factor[noisy] - 1) / np.sqrt(variance[noisy]), "norm").pvalue > 1e-3


@each_guard
@pytest.mark.parametrize("jit", [False, True])
def test_paths_agree_given_one_key(guard, jit):
    g, y = leaky_batch(777, 19)
    specs = [tf.TensorSpec([None, 19]), tf.TensorSpec([None])]
    portable = tf.function(lambda g, y: guard(g, y, seed=3, path="portable"), specs, jit_compile=jit)
    np.testing.assert_allclose(portable(g, y), guard(g, y, seed=3, path="native"), atol=1e-3)


@each_guard
@pytest.mark.parametrize("scale", [2.0**15, 1e-12, 1e-30, 1e30])
def test_same_protection_at_every_scale(guard, path, scale):
    g, y = leaky_batch()
    sent = guard(g * np.float32(scale), y, seed=0, path=path).numpy()
    np.testing.assert_allclose(sent / scale, guard(g, y, seed=0, path=path), atol=2e-3)
    assert norm_leak(sent, y) < 0.6
    assert norm_leak(g, y) > 0.95


@each_guard
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32, tf.float64])
def test_dtypes_and_ranks(guard, path, dtype):
    g, y = leaky_batch(2048, 24)
    for cut in (g.reshape(-1, 2, 3, 4), g[:, 0]):
        sent = guard(tf.cast(cut, dtype), y, seed=0, path=path)
        assert (sent.dtype, sent.shape) == (dtype, cut.shape)
        assert norm_leak(sent, y) < 0.6


@each_guard
@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_one_bad_value_spoils_the_whole_batch(guard, path, bad):
    g, y = leaky_batch()
    g[5, 3] = bad
    assert np.isnan(guard(g, y, path=path)).all()


@each_guard
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_float64_beyond_squaring_fails_closed(guard, path, scale):
    g, y = leaky_batch()
    assert np.isnan(guard(g.astype(np.float64) * scale, y, path=path)).all()


@each_guard
def test_zero_and_empty_batches(guard, path):
    assert not guard(np.zeros((4, 3)), [0, 1, 0, 1], path=path).numpy().any()
    assert guard(np.zeros((0, 3)), np.zeros(0), path=path).shape == (0, 3)


def test_label_forms_give_one_result(path):
    g, y = leaky_batch()
    expected = lg.ops.sum_kl_noise(g, y, seed=0, path=path)
    for form in (y > 0, y.astype(np.int64), y.astype(np.uint8)[:, None], np.stack([1 - y, y], 1), y.tolist()):
        np.testing.assert_array_equal(lg.ops.sum_kl_noise(g, form, seed=0, path=path), expected)


BAD_LABELS = {
    "signed": (lambda y: 2 * y - 1, "0 or 1"),
    "soft": (lambda y: 0.9 * y + 0.05, "0 or 1"),
    "nan": (lambda y: np.where(y, np.nan, y), "0 or 1"),
    "three classes": (lambda y: np.arange(len(y)) % 3, "two classes"),
    "three one-hot": (lambda y: np.eye(3)[y.astype(int)], "two classes"),
    "two tasks": (lambda y: np.stack([y, y], 1), "0 or 1"),
    "short": (lambda y: y[:-1], "one label for each row"),
    "single": (lambda y: y[:1], "one label for each row"),
    "one class": (lambda y: 0 * y, "both classes"),
}


@pytest.mark.parametrize(("spoil", "message"), BAD_LABELS.values(), ids=BAD_LABELS)
def test_bad_labels_are_errors(path, spoil, message):
    g, y = leaky_batch()
    with pytest.raises(ValueError, match=message):
        lg.ops.sum_kl_noise(g, spoil(y), path=path)
    specs = [tf.TensorSpec([None, 16]), tf.TensorSpec(None)]
    traced = tf.function(lambda g, y: lg.ops.sum_kl_noise(g, y, path=path), specs)
    with pytest.raises(tf.errors.InvalidArgumentError):
        traced(g, spoil(y).astype(np.float32))


@pytest.mark.long
def test_xla_gives_nan_where_it_cannot_raise():
    g, y = leaky_batch()
    compiled = tf.function(lg.ops.sum_kl_noise, jit_compile=True)
    assert np.isfinite(compiled(g, y)).all()
    for name in ("signed", "soft", "nan", "one class"):
        assert np.isnan(compiled(g, BAD_LABELS[name][0](y).astype(np.float32))).all()
    g[0, 0] = np.nan
    assert np.isnan(compiled(g, y)).all()


@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
@pytest.mark.parametrize("mode", ["native", "portable", "xla"])
def test_norm_auc_equals_scikit_learn(mode, scale):
    g, y = leaky_batch(3000, 2, rate=0.4)
    g = (np.round(g * 4) * scale).astype(np.float32)
    norms = np.linalg.norm(g.astype(np.float64), axis=1)
    assert len(np.unique(norms)) < 100
    auc = tf.function(lg.ops.norm_leak_auc, jit_compile=mode == "xla")
    path = "auto" if mode == "xla" else mode
    assert float(auc(g, y, path=path)) == pytest.approx(roc_auc_score(y, norms), abs=1e-9)
    assert float(auc(g, 1 - y, path=path)) == pytest.approx(1 - roc_auc_score(y, norms), abs=1e-9)
    assert np.isnan(auc(g, 0 * y, path=path))


@pytest.mark.parametrize("function", [lg.ops.norm_leak_auc, lg.ops.sum_kl_noise])
def test_xla_makes_no_array_of_all_pairs_of_rows(function):
    program = tf.function(lambda g, y: function(g, y), jit_compile=True).experimental_get_compiler_ir(
        *map(tf.constant, leaky_batch(3001, 4))
    )
    assert "[3001" in program("hlo")
    assert "3001,3001" not in program("hlo")
