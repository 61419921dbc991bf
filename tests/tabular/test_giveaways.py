import numpy as np
import pytest

from tf_labelguard.tabular import Column, Table, binary_labels, find_giveaways, read_table

ROWS = 20_000


def words(codes):
    return Column.from_codes(codes, map(str, range(codes.max() + 1)))


def named(column, labels):
    return find_giveaways(Table(len(labels), {"x": column}), labels, ["x"])


def numbers(values):
    return Column.from_numbers(values.astype(float))


GIVEAWAYS = {
    "a copy": lambda y, rng: numbers(y),
    "its opposite, as words": lambda y, rng: words(1 - y),
    "missing for negatives": lambda y, rng: numbers(np.where(y, rng.random(ROWS), np.nan)),
    "missing for positives": lambda y, rng: numbers(np.where(y, np.nan, rng.random(ROWS))),
    "zero amid the positives' values": lambda y, rng: numbers(y * rng.normal(size=ROWS)),
    "an order number": lambda y, rng: words(np.where(y, np.arange(ROWS), -1)),
    "a coupon of half the buyers": lambda y, rng: words(y * (rng.random(ROWS) < 0.5) * rng.integers(1, 9)),
    "a score": lambda y, rng: numbers(8 * y + rng.normal(size=ROWS)),
    "odd and even codes": lambda y, rng: numbers(2 * rng.integers(3, size=ROWS) + y),
}
HARMLESS = {
    "a unique ID": lambda y, rng: words(np.arange(ROWS)),
    "a visitor ID": lambda y, rng: words(rng.integers(ROWS // 2, size=ROWS)),
    "a good predictor": lambda y, rng: numbers(1.5 * y + rng.normal(size=ROWS)),
    "seldom filled": lambda y, rng: numbers(np.where(rng.random(ROWS) < 0.01, 1, np.nan)),
    "a constant": lambda y, rng: numbers(0 * y),
    "empty": lambda y, rng: numbers(np.nan * y),
}


@pytest.mark.parametrize("rate", [0.003, 0.1, 0.99])
@pytest.mark.parametrize("case", [*GIVEAWAYS, *HARMLESS])
def test_only_giveaways_are_named(case, rate):
    rng = np.random.default_rng(0)
    labels = (rng.random(ROWS) < rate).astype(int)
    found = named({**GIVEAWAYS, **HARMLESS}[case](labels, rng), labels)
    assert [giveaway.column for giveaway in found] == (["x"] if case in GIVEAWAYS else [])


def test_the_warning_has_the_shares_and_the_cure():
    labels = np.arange(1000) < 100
    (found,) = named(numbers(np.where(np.arange(1000) < 40, 7, -1)), labels)
    assert found.auc == pytest.approx(0.7)
    assert all(part in str(found) for part in ("'x'", "40% of the positives", "0.0% of the neg", "`drop`"))


@pytest.mark.parametrize(
    ("name", "label"),
    [("bank-additional-full.csv.gz", "y"), ("online_shoppers_intention.csv.gz", "Revenue")],
)
def test_public_data_raises_no_alarm(data_dir, name, label):
    table = read_table(data_dir / name)
    assert not find_giveaways(table, binary_labels(table, label).values, set(table.columns) - {label})
