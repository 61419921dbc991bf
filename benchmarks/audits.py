"""The audits on real data, beside controls with no leak: `audits.py membership|controls`."""

import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import public_data
from sklearn.ensemble import HistGradientBoostingClassifier

from tf_labelguard import audits, guards
from tf_labelguard.audits._records import Records, Vectoriser
from tf_labelguard.audits.property_table import ObservedModel
from tf_labelguard.evaluate import Task
from tf_labelguard.reference import Recipe, WideAndDeep
from tf_labelguard.tabular import class_labels, raw_columns

ADULT = public_data.adult()


def membership() -> None:
    """Boosted trees on 3,000 Adult rows. The control trains on 3,000 others."""
    records = Records.of(raw_columns(ADULT, list(ADULT.columns)[:-1], np.arange(ADULT.rows)))
    y, encode = class_labels(ADULT, "income", None, "", ""), Vectoriser(records)
    members, others, spare, _ = np.split(
        np.random.default_rng(0).permutation(ADULT.rows), [3000, 9000, 12_000]
    )
    for name, rows, trees in (("control", spare, 100), *((f"{n} trees", members, n) for n in (10, 100, 600))):
        model = HistGradientBoostingClassifier(max_iter=trees, random_state=0).fit(
            encode(records.take(rows)), y[rows]
        )
        start, sets = (
            time.perf_counter(),
            ((records.take(part).columns, y[part]) for part in (members, others)),
        )
        audit = audits.audit_membership(
            lambda x, model=model: model.predict_proba(encode(Records.of(x))), *sets
        )
        print(name, audit.advice, audit.tables, f"SocInf accuracy {audit.attacks['SocInf'].accuracy:.3f}")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"{time.perf_counter() - start:.0f} s, {peak} MiB")


def controls() -> None:
    """A property drawn at random, and members drawn at random from users who all get the same list."""
    task = Task.of(ADULT, "income", positive=">50K")
    blueprint = WideAndDeep(Recipe(wide_shrinkage=0, deep_shrinkage=0)).blueprint(task, task.split(0))
    model = ObservedModel(blueprint, task.split(0), guards.parse("none"), 0)
    coin = np.random.default_rng(0).random(ADULT.rows) < 0.5
    print(audits.audit_property(model.observe, coin).advice)
    path = Path(os.environ["LABELGUARD_DATA"], "movielens-small-ratings.csv.gz")
    log = np.loadtxt(path, int, delimiter=",", skiprows=1, usecols=(0, 1)).T
    users = np.random.default_rng(0).permutation(np.unique(log[0]))[:200].tolist()
    lists = dict.fromkeys(users, np.argsort(-np.bincount(log[1]))[:100].tolist())
    print(audits.audit_recommender(*log, lists=lists, members=users[:100]).advice)


for name in sys.argv[1:]:
    {"membership": membership, "controls": controls}[name]()
