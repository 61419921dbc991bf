"""Realistic cut-layer gradients, and small NumPy stand-ins for the guards."""

import numpy as np

from tf_labelguard.attacks import AttackSuite, Batch


class World:
    """A fixed ReLU head on low-rank embeddings. Row i's gradient is (p_i - y_i) * J_i / rows."""

    def __init__(self, width=32, rank=6, rate=0.15, signal=1.0, canary_share=0.0, seed=0):
        self.rng = np.random.default_rng(seed)
        self.rate, self.signal, self.canary_share = rate, signal, canary_share
        self.mixing = self.rng.normal(size=(rank, width)) * 0.7 ** np.arange(rank)[:, None]
        self.weights = self.rng.normal(size=(rank, width)) * 0.6 ** np.arange(rank)[:, None]

    def draw(self, rows):
        latent = self.rng.normal(size=(rows, len(self.mixing)))
        p = 1 / (1 + np.exp(-self.signal * latent[:, 0] - np.log(self.rate / (1 - self.rate))))
        canaries = self.rng.random(rows) < self.canary_share
        labels = self.rng.random(rows) < np.where(canaries, self.rate, p)
        active = latent > 0
        active[:, 0] = True
        jacobian = active @ self.weights / rows
        return {
            "labels": labels,
            "clean": (p - labels)[:, None] * jacobian,
            "embeddings": latent @ self.mixing,
            "canaries": canaries,
            "if_negative": p[:, None] * jacobian,
            "if_positive": (p - 1)[:, None] * jacobian,
        }


def unguarded(rows, rng):
    return rows["clean"]


def pure_noise(rows, rng):
    return rng.normal(size=rows["clean"].shape)


def max_norm(rows, rng):
    energy = (rows["clean"] ** 2).sum(axis=1, keepdims=True)
    return rows["clean"] * (1 + np.sqrt(energy.max() / energy - 1) * rng.normal(size=energy.shape))


def isotropic(scale):
    def guard(rows, rng):
        clean = rows["clean"]
        return clean + scale * np.linalg.norm(clean, axis=1).max() * rng.normal(size=clean.shape)

    return guard


def sum_kl(floor, target=0.16):
    """Matches the classes' variances, then hides the gap between their means."""

    def guard(rows, rng):
        clean, labels = rows["clean"], rows["labels"]
        u, v = clean[~labels].var(axis=0).mean(), clean[labels].var(axis=0).mean()
        gap = clean[labels].mean(axis=0) - clean[~labels].mean(axis=0)
        across = (1 + floor) * max(u, v) - np.where(labels, v, u)[:, None]
        along = rng.normal(size=(len(clean), 1)) * gap / np.sqrt(target)
        return clean + along + np.sqrt(across) * rng.normal(size=clean.shape)

    return guard


def randomised(keep):
    def guard(rows, rng):
        told = rows["labels"] ^ (rng.random(len(rows["labels"])) > keep)
        return np.where(told[:, None], rows["if_positive"], rows["if_negative"])

    return guard


def attack(names, guard, world=None, *, batches=8, rows=512, **options):
    world = world or World()
    suite = AttackSuite(names, **options)
    for _ in range(batches):
        drawn = world.draw(rows)
        suite.observe(Batch(guard(drawn, world.rng).astype(np.float32), **drawn))
    return suite
