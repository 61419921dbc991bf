import json

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from tf_labelguard._base._errors import InputError
from tf_labelguard.pooling._choice import GroupChoice, choose_groups


def day(seed, rows=50_000):
    rng = np.random.default_rng(seed)
    return {
        "shop": rng.integers(150, size=rows),
        "country": rng.choice(["de", "fr", "jp"], rows),
        "slot": rng.integers(300, size=(rows, 1)).astype("float32"),
        "stars": rng.integers(2, 11, size=rows) / 2,
        "price": np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(3, 2, rows)),
        "dense": rng.normal([0, 5000], 1.3, (rows, 2)),
        "time": np.datetime64("2026-01-01") + (86_400 * (seed + rng.random(rows))).astype("m8[s]"),
        "request": rng.integers(2**62, size=rows),
        "visitor": rng.integers(rows // 3, size=rows),
        "version": np.ones(rows),
        "photo": np.zeros((rows, 2, 2)),
    }


def test_codes_stay_amounts_are_binned_and_the_useless_are_named():
    assert str(choose_groups([day(0)])) == (
        "As codes: country, shop, slot, stars. In bins: dense[0], dense[1], price, slot, time. "
        "Left out as constant: version. Left out as nearly unique: request, visitor. "
        "Left out as not a few values for each row: photo."
    )


def test_neither_the_day_nor_the_order_of_its_rows_changes_the_choice():
    rows = day(0)
    parts = np.array_split(np.random.default_rng(0).permutation(50_000), 300)
    batches = ({name: column[part] for name, column in rows.items()} for part in parts)
    assert choose_groups(batches) == choose_groups([rows]) == choose_groups([day(1)])


def test_a_stored_choice_gives_the_same_tokens():
    choice, rows = choose_groups([day(0)]), day(1, 100)
    stored = GroupChoice.from_json(json.loads(json.dumps(choice.to_json())))
    np.testing.assert_equal(stored(rows), choice(rows))
    with pytest.raises(InputError, match="pooled by 'country'"):
        stored({"shop": [1]})


@pytest.mark.parametrize("shape", [np.positive, np.exp, np.sinh, lambda x: np.exp(4 * x), lambda x: 1e9 + x])
def test_a_few_bins_keep_the_signal_on_any_scale(shape):
    rng = np.random.default_rng(0)
    cause = rng.normal(size=20_000)
    labels, rows = rng.random(20_000) < expit(2 * cause), {"amount": shape(cause)}
    (tokens,) = choose_groups([rows])(rows).values()
    _, places, sizes = np.unique(tokens, return_inverse=True, return_counts=True)
    rates = np.bincount(places, labels) / sizes
    assert len(sizes) < 60 and roc_auc_score(labels, rates[places]) > roc_auc_score(labels, cause) - 0.015


def test_a_long_tail_of_rare_codes_does_not_hide_the_common_ones():
    codes = np.append(np.arange(200_000), np.arange(100_000) % 5)
    assert choose_groups([{"item": codes}]) and not choose_groups([{"item": codes[:210_000]}])


def test_whole_floats_with_a_jagged_histogram_are_codes_and_others_are_binned_too():
    rng = np.random.default_rng(0)
    ids, ages = rng.choice(500, 30_000, p=rng.dirichlet(np.ones(500))), rng.gamma(9, 4, 30_000).round()
    views = np.where(rng.random(30_000) < 0.7, 0, rng.lognormal(3, 1, 30_000).round())
    choice = choose_groups([{"user": ids.astype(float), "age": ages, "views": views}])
    assert str(choice) == "As codes: age, user, views. In bins: age, views."
