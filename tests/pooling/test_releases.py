import concurrent.futures
import shutil
import subprocess
import sys

import numpy as np
import pytest
from support import TESTS

from tf_labelguard._base._errors import InputError
from tf_labelguard.pooling import Pool, _noise, _pool, pool_labels

IDS = np.arange(600)
LABELS = IDS % 20 < 5


class Holder:
    """A label holder whose every call is a restart. It records the charges, and the rows given noise."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.charges, self.counted = folder, {}, []
        release = Pool._release

        def counting(*given):
            made = release(*given)
            self.counted.append(made.header.rows)
            return made

        monkeypatch.setattr(Pool, "_release", counting)

    def __call__(self, rows=IDS, labels=LABELS, tokens=IDS % 20, with_ids=True, **options):
        pool = Pool(self.folder, self.charges.__setitem__)
        ids = rows if with_ids else None
        return pool_labels({"ad": tokens[rows]}, labels[rows], ids=ids, pool=pool, **{"sum_kl": 1, **options})

    @property
    def spent(self):
        assert Pool(self.folder).spent() == sum(self.charges.values())
        return sum(self.charges.values())


@pytest.fixture
def holder(tmp_path, monkeypatch):
    return Holder(tmp_path / "pooled", monkeypatch)


@pytest.mark.parametrize("with_ids", [True, False])
def test_a_restart_reuses_the_release(holder, with_ids):
    assert holder(with_ids=with_ids).tobytes() == holder(with_ids=with_ids).tobytes()
    assert (holder.counted, holder.spent) == ([600], 1)


def test_with_ids_order_and_windows_are_free_and_each_day_is_released_once(holder):
    first = holder(IDS[:300])
    np.testing.assert_array_equal(holder(IDS[299::-1]), first[::-1])
    holder(IDS[100:450]), holder(IDS[400:]), holder()
    assert (holder.counted, holder.spent) == ([300, 150, 150], 1)


def test_without_ids_other_rows_may_overlap_so_they_add_up(holder):
    holder(IDS[:310], with_ids=False), holder(IDS[310:], with_ids=False), holder()
    assert holder.spent == 3


@pytest.mark.parametrize("with_ids", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        {"tokens": np.where(IDS == 7, 8, np.where(IDS == 8, 7, IDS % 20))},
        {"revision": 1},
        {"sum_kl": 0.5},
        {"seed": 1},
    ],
    ids=["two rows with one label swap tokens", "revision", "sum_kl", "seed"],
)
def test_other_tokens_or_settings_are_a_new_release_with_new_noise(holder, with_ids, change):
    assert (holder(with_ids=with_ids) != holder(with_ids=with_ids, **change)).mean() > 0.9
    assert (holder.counted, holder.spent) == ([600, 600], 1 + change.get("sum_kl", 1))


@pytest.mark.parametrize("with_ids", [True, False])
def test_one_changed_label_releases_all_rows_anew_with_a_warning(holder, with_ids):
    first = holder(with_ids=with_ids, seed=0)
    with pytest.warns(UserWarning, match="Labels have changed"):
        second = holder(labels=LABELS | (IDS == 7), with_ids=with_ids, seed=0)
    assert (first != second).all() and (holder.counted, holder.spent) == ([600, 600], 2)


@pytest.mark.parametrize("with_ids", [True, False])
def test_a_run_that_resumes_after_others_gets_the_soft_labels_that_it_began_with(holder, with_ids):
    first = holder(IDS[:310], with_ids=with_ids)
    holder(IDS[310:], with_ids=with_ids), holder(with_ids=with_ids, sum_kl=0.5)
    assert holder(IDS[:310], with_ids=with_ids).tobytes() == first.tobytes() and len(holder.counted) == 3


def test_where_the_first_label_stands_a_change_shows_nowhere(holder):
    first = holder(first_label_stands=True)
    assert holder(labels=~LABELS, first_label_stands=True).tobytes() == first.tobytes()
    assert (holder.counted, holder.spent) == ([600], 1)
    with pytest.raises(ValueError, match="needs ids"):
        holder(with_ids=False, first_label_stands=True)


def test_the_total_is_that_of_the_most_exposed_example(holder):
    for revision, rows in enumerate([IDS[:300], IDS[200:500], IDS[400:]]):
        holder(rows, revision=revision)
    assert holder.spent == 2
    holder(IDS[450:460], revision=3)
    assert holder.spent == 3


def test_a_release_is_charged_before_its_noise_is_drawn(tmp_path, monkeypatch):
    def refuse(name, sum_kl):
        raise ValueError("over the cap")

    monkeypatch.setattr(_noise, "add_noise", None)
    with pytest.raises(ValueError, match="over the cap"):
        pool_labels(IDS % 20, LABELS, sum_kl=1, pool=Pool(tmp_path, refuse))
    assert Pool(tmp_path).spent() == 0


@pytest.mark.parametrize(
    ("owner", "step"), [(_pool.CountRelease, "seal"), (_pool, "write_document"), (_pool, "fit")]
)
def test_a_crash_at_any_step_costs_nothing_more(holder, monkeypatch, owner, step):
    def crash(*given):
        raise KeyboardInterrupt

    holder(IDS[:100])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, step, crash)
        holder(revision=1)
    holder(revision=1)
    assert (holder.counted, holder.spent) == ([100, 600], 2)


def test_racing_callers_share_one_release(holder):
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        results = {future.result().tobytes() for future in [threads.submit(holder) for _ in range(4)]}
    assert len(results) == 1 and holder.counted == [600]


@pytest.mark.parametrize("damage", ["delete", "truncate", "alter"])
@pytest.mark.parametrize(
    "name", ["pool.json", *(f"000000/{file}" for file in ("release.json", "tokens", "rows", "examples"))]
)
def test_damage_is_refused_and_nothing_is_released_again(holder, name, damage):
    first, path = holder(), holder.folder / name
    whole = path.read_bytes()
    path.unlink()
    if damage != "delete":
        path.write_bytes(whole[:-9] if damage == "truncate" else whole[:-9] + b"x" + whole[-8:])
    with pytest.raises(InputError, match="missing or damaged"):
        holder()
    path.write_bytes(whole)
    assert holder().tobytes() == first.tobytes() and holder.counted == [600]


def test_a_lost_release_is_refused_and_a_lost_pool_is_charged_again(holder):
    holder(IDS[:300]), holder(IDS[300:])
    shutil.rmtree(holder.folder / "000001")
    with pytest.raises(InputError, match="000001"):
        holder()
    shutil.rmtree(holder.folder)
    holder()
    assert sum(holder.charges.values()) == 2


def test_a_stored_release_of_format_1_is_reused(holder):
    shutil.copytree(TESTS / "stored" / "pooled_format_1", holder.folder)
    soft = holder(IDS[:200], seed=0)
    assert (holder.counted, holder.spent) == ([], 1) and soft[LABELS[:200]].mean() > 0.5


def test_pooling_needs_no_tensorflow():
    script = "import sys, tf_labelguard.pooling; assert not {'tensorflow', 'keras'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_rows_that_share_an_id_and_not_their_groups_are_warned_of(recwarn):
    twice = np.tile(IDS, 2)
    pool_labels({"ad": twice % 20}, LABELS[twice], ids=twice, sum_kl=1)
    assert not recwarn.list
    with pytest.warns(RuntimeWarning, match="570 of 600 rows have the ID of an earlier row"):
        pool_labels({"ad": IDS % 20}, LABELS, ids=0 * IDS, sum_kl=1)
