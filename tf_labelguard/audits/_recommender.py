"""Membership inference against recommenders (Zhang, Ren, Wang, Ren, Chen, Hu and Zhang 2021)."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError
from tf_labelguard.audits._result import LEAST_SCORED, Audit, Rows, attack_model, aucs, findings

_MOST_USERS, _MOST_ITEMS, _LEAST_HISTORY = 3000, 10_000, 5
_POOL = 10  # Popularity randomisation draws from this many times the list's length.
_REMEDY = "new users get popular items and members get personal ones, so personalise from history for all."
_FACTORS = 32
Lists = list[np.ndarray]
# From a users-by-items matrix of 0 and 1, and a seed, to scores of the same shape.
Recommender = Callable[[np.ndarray, int], np.ndarray]


def item_based(used: np.ndarray, seed: int) -> np.ndarray:
    """The sum of cosine similarities to the user's items."""
    units = normalize(used, axis=0)
    return np.asarray(used @ units.T @ units)


def item_vectors(used: np.ndarray, seed: int) -> np.ndarray:
    """The items' latent factors."""
    _, sizes, directions = randomized_svd(used, min(_FACTORS, len(used) // 3), random_state=seed)
    return np.asarray(directions.T * np.sqrt(sizes))


def latent_factor(used: np.ndarray, seed: int) -> np.ndarray:
    directions = normalize(item_vectors(used, seed), axis=0)
    return np.asarray(used @ directions @ directions.T)


def neural(used: np.ndarray, seed: int) -> np.ndarray:
    """Neural collaborative filtering (He et al. 2017), with four sampled negatives for each interaction."""
    import keras

    keras.utils.set_random_seed(seed)
    rng, inputs = np.random.default_rng(seed), [keras.Input([], dtype="int64") for _ in used.shape]
    user, item = (keras.layers.Embedding(size, 32)(x) for size, x in zip(used.shape, inputs, strict=True))
    deep = keras.layers.Dense(16, "relu")(keras.ops.concatenate([user[:, 16:], item[:, 16:]], 1))
    logit = keras.layers.Dense(1)(keras.ops.concatenate([user[:, :16] * item[:, :16], deep], 1))
    model = keras.Model(inputs, logit)
    model.compile(keras.optimizers.Adam(0.01), keras.losses.BinaryCrossentropy(from_logits=True))
    users, items = rng.choice(np.argwhere(used), 200 * 2048).T
    items = np.where(rng.random(len(items)) < 0.2, items, rng.integers(used.shape[1], size=len(items)))
    model.fit([users, items], used[users, items], batch_size=2048, verbose=0, shuffle=False)
    return np.asarray(model.predict([*np.indices(used.shape).reshape(2, -1)], 2**16, 0)).reshape(used.shape)


def popular(used: np.ndarray, seed: int) -> np.ndarray:
    """The same for everyone. It still leaks a little, since only members count towards it."""
    return np.tile(used.sum(0), (len(used), 1))


RECOMMENDERS = {"item": item_based, "latent": latent_factor, "neural": neural, "popular": popular}


class _Log:
    """Users by items. Each user has one item held out, for the hit rate."""

    def __init__(self, users: Any, items: Any, first: Collection[Any], rng: np.random.Generator) -> None:
        if len(users) != len(items):
            raise InputError("users and items must have one entry for each interaction.")
        people, user = np.unique(np.asarray(users), return_inverse=True)
        things, item = np.unique(np.asarray(items), return_inverse=True)
        kept = np.argsort(-np.bincount(item), kind="stable")[:_MOST_ITEMS]
        used = sparse.csr_array((np.ones(len(user)), (user, item)), (len(people), len(things)))[:, kept] > 0
        active = rng.permutation(np.flatnonzero(used.sum(axis=1) >= _LEAST_HISTORY))
        listed = np.isin(people[active], list(first))
        active = np.concatenate([active[listed][: _MOST_USERS // 3], active[~listed]])[:_MOST_USERS]
        if len(active) < 6 * LEAST_SCORED:
            raise InputError(
                f"The audit needs {6 * LEAST_SCORED} users with {_LEAST_HISTORY} or more items, but has "
                f"{len(active):,}. Give more rows."
            )
        self.users, self.items = people[active].tolist(), things[kept].tolist()
        self.used = used[active].toarray().astype(np.float32)
        self.held_out = np.array([rng.choice(np.flatnonzero(row)) for row in self.used])
        self.used[np.arange(len(active)), self.held_out] = 0


def _top(scores: np.ndarray, used: np.ndarray, length: int) -> Lists:
    """Each user's best items, among those that they have not used."""
    return list(np.argsort(-np.where(used > 0, -np.inf, scores), 1, kind="stable")[:, :length])


def _serve(used: np.ndarray, model: Recommender, length: int, rng: np.random.Generator) -> dict[str, Lists]:
    """Each user's list, without and with the defence. The first half of the users are the members.

    Members get personal lists. The others get popular items: the top ones, or with the defence a draw.
    """
    known, others = np.split(used, [len(used) // 2])
    scores = np.asarray(model(known, int(rng.integers(2**31))))
    if scores.shape != known.shape:
        raise InputError(f"The recommender must give scores of shape {known.shape}, not {scores.shape}.")
    personal, pool = _top(scores, known, length), _top(known.sum(0), others, _POOL * length)
    return {
        "as served": personal + [row[:length] for row in pool],
        "popularity randomisation": personal + [rng.choice(row, length, replace=False) for row in pool],
    }


def audit_recommender(
    users: Any,
    items: Any,
    *,
    target: str | Recommender = "item",
    lists: Mapping[Any, Sequence[Any]] | None = None,
    members: Collection[Any] = (),
    shadows: Sequence[str] = ("item", "latent", "neural"),
    length: int = 100,
    seed: int = 0,
) -> Audit:
    """Can someone who sees a user's history and ranked list tell whether the recommender trained on them?

    Disjoint sets of users give the item vectors, train the shadow recommenders, and are scored.

    Args:
        users, items: One entry for each interaction.
        target: "item", "latent", "neural" or "popular"; or a function from the members' users-by-items
            matrix and a seed to scores of that shape.
        lists: In place of a target, the ranked items that your system gave to each audited user.
        members: Those of the users in `lists` whom it was trained on.
        length: Items in a list.
    """
    for name in [*shadows, *([] if callable(target) else [target])]:
        _checks.choice("recommender", name, list(RECOMMENDERS))
    rng = np.random.default_rng(seed)
    log = _Log(users, items, lists or (), rng)
    length = min(_checks.count("length", length), len(log.items) // 4)
    count = sum(user in lists for user in log.users) if lists else len(log.users) // 3
    if len(log.users) - count < 4 * LEAST_SCORED or not length:
        raise InputError(
            f"The attacker needs {4 * LEAST_SCORED} users with no list, and 4 items. Give more rows."
        )
    victims, (practice, factorised) = np.arange(count), np.array_split(np.arange(count, len(log.users)), 2)
    vectors, popularity = item_vectors(log.used[factorised], seed), np.log1p(log.used[factorised].sum(0))

    if lists:
        number = {item: index for index, item in enumerate(log.items)}
        given = ([number[item] for item in lists[user] if item in number] for user in log.users[:count])
        served = {"as served": [np.array(row[:length], int) for row in given]}
        truth = np.isin(np.array(log.users)[victims], list(members))
    else:
        served = _serve(log.used[victims], target if callable(target) else RECOMMENDERS[target], length, rng)
        truth = victims < count // 2

    def features(people: np.ndarray, ranked: Lists) -> tuple[np.ndarray, np.ndarray]:
        """The paper's difference of mean item vectors, and how popular and how often listed the items are."""
        history, sizes = log.used[people], np.maximum([len(row) for row in ranked], 1)[:, None]
        offered = np.stack([vectors[row].sum(0) for row in ranked]) / sizes
        listed = np.bincount(np.concatenate(ranked), minlength=len(vectors)) / len(ranked)
        liked = np.array([[popularity[row].sum(), listed[row].sum()] for row in ranked]) / sizes
        return history @ vectors / history.sum(1, keepdims=True) - offered, liked

    # Each shadow runs twice, so that every practice user is once a member and once not.
    orders, was_member = (practice, practice[::-1]), np.tile(np.arange(len(practice)) < len(practice) // 2, 2)
    runs = {name: [_serve(log.used[o], RECOMMENDERS[name], length, rng) for o in orders] for name in shadows}
    found, hit_rates = {}, []
    for setting, ranked in served.items():
        (gap, liked), scores = features(victims, ranked), {}
        for name, pair in runs.items():
            first, second = (features(order, run[setting]) for order, run in zip(orders, pair, strict=True))
            scores[f"{name} shadow"] = attack_model(np.vstack([first[0], second[0]]), was_member, seed)(gap)
            if name == shadows[0]:
                scores["popularity"] = attack_model(np.vstack([first[1], second[1]]), was_member, seed)(liked)
        found[setting] = findings(scores, truth)
        hits = np.array([item in row for item, row in zip(log.held_out[victims], ranked, strict=True)])
        rates = {"members": float(hits[truth].mean()), "others": float(hits[~truth].mean())}
        hit_rates.append({"setting": setting, **rates})
    tables: dict[str, Rows] = {
        "AUC by setting": [{"setting": setting, **aucs(each)} for setting, each in found.items()],
        # A real system may have trained on the held-out item.
        f"Hit rate at {length}": [] if lists else hit_rates,
    }
    return Audit("recommender", found["as served"], _REMEDY, tables)
