"""sumKL noise as the report describes it: stock ops, a Python solver, and a power that grows by 1.5."""

import numpy as np
import tensorflow as tf
from scipy import optimize

TARGET = 0.16


def _solve(u: float, v: float, width: int, gap_sq: float, rate: float) -> np.ndarray:
    """Noise variances as [along, across] for each class."""
    variances, weights, quiet = np.array([u, v]) / gap_sq, np.array([1 - rate, rate]), int(v < u)

    def spend(shares: np.ndarray, power: float) -> np.ndarray:
        noise = np.zeros((2, 2))
        noise[quiet] = shares[0] * power / weights[quiet] / width
        noise[:, 0] += (1 - shares[0]) * power * np.array([1 - shares[1], shares[1]]) / weights
        return noise

    def sum_kl(shares: np.ndarray, power: float) -> float:
        (a, e), (b, f) = variances[:, None] + spend(shares, power)
        return ((width - 1) * (e - f) ** 2 / (e * f) + (a - b) ** 2 / (a * b) + 1 / a + 1 / b) / 2

    shares = np.array([0.5, rate])
    for power in 1.5 ** np.arange(100):
        best = optimize.minimize(sum_kl, shares, (power,), method="SLSQP", bounds=[(0, 1)] * 2)
        shares = best.x
        if best.fun <= TARGET:
            return (gap_sq * spend(shares, power)).astype(np.float32)
    raise ArithmeticError("The search did not reach the target.")


def reports_way(gradients: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    (low, u), (high, v) = (tf.nn.moments(tf.boolean_mask(gradients, labels == k), [0]) for k in (0, 1))
    gap = high - low
    problem = [
        tf.reduce_mean(u),
        tf.reduce_mean(v),
        tf.size(gap),
        tf.reduce_sum(gap**2),
        tf.reduce_mean(labels),
    ]
    variances = tf.reshape(tf.numpy_function(_solve, problem, tf.float32), [2, 2])
    along, across = tf.split(tf.gather(variances, tf.cast(labels, tf.int32)), 2, 1)
    stretch = tf.sqrt(along - across) * tf.random.normal(tf.shape(along)) * tf.math.l2_normalize(gap)
    return gradients + stretch + tf.sqrt(across) * tf.random.normal(tf.shape(gradients))
