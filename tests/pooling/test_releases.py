"""Each example is counted once, each release is charged before it is used, and the fit follows the day."""

import concurrent.futures
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import TESTS

import tf_labelguard as lg
from tf_labelguard.pooling import _noise, _pool, bounds
from tf_labelguard.pooling._release import CountRelease
from tf_labelguard.privacy._account import Account
from tf_labelguard.privacy._opening import create_throwaway_key

IDS = np.arange(600)
LABELS = IDS % 20 < 5
RAISED = {"max_epsilon": 50}


class Holder:
    """A label holder whose every call is a restart. It records how many rows were given noise each time."""

    def __init__(self, key, monkeypatch):
        self.key, self.folder, self.counted = key, Path(f"{key}.account"), []
        finish = CountRelease.finish

        def counting(writer, tokens, header, ids):
            self.counted.append(header.rows)
            finish(writer, tokens, header, ids)

        monkeypatch.setattr(CountRelease, "finish", counting)

    def __call__(self, rows=IDS, labels=LABELS, tokens=IDS % 20, column="ad", first_id=0, **options):
        options = {"sum_kl": 1, "key_file": self.key, **options}
        return lg.pool_labels({column: tokens[rows]}, labels[rows], ids=rows + first_id, **options)

    @property
    def spent(self):
        return lg.PooledLabels(key_file=self.key).privacy_statement().sum_kl


@pytest.fixture
def holder(key, monkeypatch):
    return Holder(key, monkeypatch)


def test_restarts_order_and_windows_are_free_and_each_day_is_released_once(holder):
    first = holder(IDS[:300])
    np.testing.assert_array_equal(holder(IDS[299::-1]), first[::-1])
    holder(IDS[100:450]), holder(IDS[400:]), holder()
    assert (holder.counted, holder.spent) == ([300, 150, 150], 1)


def test_the_first_label_and_the_first_tokens_stand(holder):
    first = holder()
    assert holder(labels=~LABELS).tobytes() == first.tobytes()
    assert holder(tokens=np.where(IDS % 3, IDS % 20, IDS)).tobytes() == first.tobytes()
    assert (holder.counted, holder.spent) == ([600], 1)


@pytest.mark.parametrize(
    "change", [{"revision": 1}, {"sum_kl": 0.5}, {"task": "signup"}, {"column": "site"}], ids=str
)
def test_other_terms_count_the_rows_again_only_under_a_raised_cap(holder, change):
    first = holder()
    with pytest.raises(ValueError, match="max_epsilon="):
        holder(**change)
    assert (first != holder(**change, **RAISED)).mean() > 0.9
    assert (holder.counted, holder.spent) == ([600, 600], 1 + change.get("sum_kl", 1))


@pytest.mark.parametrize("change", [{"revision": 1}, {"task": "signup"}, {"column": "site"}], ids=str)
def test_counts_under_other_terms_stay_out_of_the_fit(holder, change):
    for day in range(3):
        holder(labels=~LABELS, first_id=600 * day)
    assert np.abs(holder(first_id=1800, **change) - LABELS).mean() < 0.2 and holder.spent == 1


def test_a_run_that_resumes_after_others_gets_the_soft_labels_that_it_began_with(holder):
    first = holder(IDS[:310])
    holder(IDS[310:]), holder(sum_kl=0.5, **RAISED)
    assert holder(IDS[:310]).tobytes() == first.tobytes() and len(holder.counted) == 3


def test_the_fit_reads_the_releases_that_hold_the_rows_and_only_recent_others(holder, monkeypatch):
    read, fit = [], _pool.fit
    monkeypatch.setattr(_pool, "RECENT_RELEASES", 3)
    monkeypatch.setattr(_pool, "fit", lambda releases: read.append(len(releases)) or fit(releases))
    for rows in np.split(IDS, 6):
        holder(rows)
    holder(IDS[[0, 599]]), holder()
    assert read == [1, 2, 3, 3, 3, 3, 4, 6]


def test_the_total_is_that_of_the_most_exposed_example(holder):
    for revision, rows in enumerate([IDS[:300], IDS[200:500], IDS[400:]]):
        holder(rows, revision=revision, max_epsilon=bounds(2).epsilon)
    assert holder.spent == 2
    holder(IDS[450:460], revision=3, **RAISED)
    assert holder.spent == 3


def test_a_release_is_refused_before_its_noise_is_drawn(holder, monkeypatch):
    holder(IDS[:1])
    monkeypatch.setattr(_noise, "add_noise", None)
    with pytest.raises(ValueError, match="max_epsilon="):
        holder(revision=1)
    assert holder.spent == 1


@pytest.mark.parametrize(
    ("owner", "step"),
    [
        (CountRelease, "write_rows"),
        (Account, "record"),
        (Account, "spent_with"),
        (Account, "sync"),
        (_pool, "fit"),
    ],
)
def test_a_crash_at_any_step_costs_nothing_more(holder, monkeypatch, owner, step):
    def crash(*given):
        raise KeyboardInterrupt

    holder(IDS[:100])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, crash)
        holder()
    soft = holder()
    assert holder.spent == 1 and holder.counted[-1] == 500
    assert holder().tobytes() == soft.tobytes() and np.abs(soft - LABELS).mean() < 0.2


def test_racing_callers_share_one_release(holder):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = {future.result().tobytes() for future in [threads.submit(holder) for _ in range(4)]}
    assert len(results) == 1 and holder.counted == [600]


@pytest.mark.parametrize("damage", ["delete", "truncate", "alter"])
@pytest.mark.parametrize("name", ["release.json", "tokens", "rows"])
def test_damage_is_refused_and_nothing_is_released_again(holder, name, damage):
    first, (path,) = holder(), holder.folder.glob(f"pooled/*/{name}")
    whole = path.read_bytes()
    path.unlink()
    if damage != "delete":
        path.write_bytes(whole[:-9] if damage == "truncate" else whole[:-9] + b"x" + whole[-8:])
    with pytest.raises(ValueError, match=r"is (missing|damaged)"):
        holder()
    path.write_bytes(whole)
    assert holder().tobytes() == first.tobytes() and holder.counted == [600]


def test_lost_releases_are_refused_even_for_new_rows(holder):
    holder(IDS[:300])
    shutil.rmtree(holder.folder / "pooled")
    with pytest.raises(ValueError, match="missing from the account"):
        holder(IDS[300:])


def test_the_account_holds_no_true_label(tmp_path):
    def stored(labels, key):
        create_throwaway_key(key, 0)
        lg.pool_labels({"ad": IDS % 20}, labels, sum_kl=1, ids=IDS, key_file=key)
        files = [path for path in Path(f"{key}.account").rglob("*") if path.suffix == ".journal"]
        return [path.read_bytes() for path in files] + [
            path.read_bytes()[:-5]
            for name in ("rows", "tokens")
            for path in Path(f"{key}.account").rglob(name)
        ]

    same_counts = np.roll(IDS < 100, 200)
    assert stored(IDS < 100, tmp_path / "a") == stored(same_counts, tmp_path / "b")


def test_a_pool_of_format_1_is_imported_and_reused(holder):
    for _ in range(2):
        lg.migrations.import_pool(TESTS / "stored" / "pooled_format_1", key_file=holder.key)
    holder.counted.clear()
    soft = holder(IDS[:200], labels=~LABELS)
    assert (holder.counted, holder.spent) == ([], 1) and soft[LABELS[:200]].mean() > 0.5


def test_pooling_needs_no_tensorflow(tmp_path):
    script = f"""import sys, tf_labelguard as lg
lg.pool_labels([1, 2], [0, 1], sum_kl=1, ids=["a", "b"], key_file={str(tmp_path / "key")!r})
assert not {{'tensorflow', 'keras'}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_example_that_comes_twice_is_counted_once_and_users_as_ids_are_refused(holder):
    holder(np.tile(IDS, 2))
    assert holder.counted == [600]
    with pytest.raises(ValueError, match="users="):
        lg.pool_labels({"ad": IDS % 20}, LABELS, ids=IDS // 8, sum_kl=1, key_file=holder.key)
