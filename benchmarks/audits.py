"""The audits on real data: `audits.py properties|membership|recommender|controls`."""

import itertools
import os
import sys
from pathlib import Path

import numpy as np
import public_data
from markdown_table import print_header, print_row

from tf_labelguard import audits, guards
from tf_labelguard.audits._property_table import ObservedModel, audit_table
from tf_labelguard.audits._targets import Records, known_recipe
from tf_labelguard.evaluate import Task
from tf_labelguard.evaluate._blueprint import table_blueprint
from tf_labelguard.reference import Recipe, WideAndDeep
from tf_labelguard.tabular import Table, binary_labels, class_labels, raw_columns

ADULT = public_data.adult()
# As in `labelguard audit property`: a prior on the ID tables would move every row of them at each step.
MODEL = WideAndDeep(Recipe(wide_shrinkage=0, deep_shrinkage=0))


def with_interval(found: audits.Audit | audits.Finding) -> str:
    return "{:.3f} ({:.3f} to {:.3f})".format(found.auc, *found.interval)


def interactions() -> np.ndarray:
    path = Path(os.environ["LABELGUARD_DATA"], "movielens-small-ratings.csv.gz")
    return np.loadtxt(path, int, delimiter=",", skiprows=1, usecols=(0, 1)).T


def properties() -> None:
    without_race = Table(ADULT.rows, {name: x for name, x in ADULT.columns.items() if name != "race"})
    task = Task.of(without_race, "income", positive=">50K")
    specs = [*map(guards.parse, ("none", "max-norm", "sum-kl:0.16", "label-dp:1"))]
    has_property = binary_labels(ADULT, "race", "White").values == 1
    audit = audit_table(MODEL, task, has_property, specs, batch_size=32, seed=0)
    settings = audit.tables["Single-batch AUC by setting"]
    print_header(*(title[0].upper() + title[1:] for title in settings[0]))
    for setting, *figures in map(dict.values, settings):
        print_row(f"`{setting}`", *(f"{figure:.2f}" for figure in figures))
    print(audit.tables["The property"], audit.tables["Membership through embedding rows"])


def membership() -> None:
    """Boosted trees on 1,500 Adult rows. The control trains on 1,500 others."""
    records = Records.of(raw_columns(ADULT, list(ADULT.columns)[:-1], np.arange(ADULT.rows)))
    y, train = class_labels(ADULT, "income", None, "", ""), known_recipe("trees")
    titles = (
        "RMIA",
        "Best without `train=`",
        "SocInf",
        "Best with `decimals=1`",
        "Best with `label_only=True`",
    )
    print_header("Target", "Seed", *titles)
    for seed, is_control in itertools.product(range(3), (False, True)):
        rows = np.random.default_rng(seed).permutation(ADULT.rows)
        members, others, spare = (
            (records.take(part).columns, y[part]) for part in np.split(rows[:6000], [1500, 4500])
        )
        audit = audits.audit_membership(
            train(*(spare if is_control else members)), members, others, train=train, seed=seed
        )
        plain = max(
            (found for name, found in audit.attacks.items() if name != "RMIA"), key=lambda found: found.auc
        )
        shown = (audit.attacks["RMIA"], plain, audit.attacks["SocInf"])
        limited = (
            max(option[name] for name in audit.attacks)
            for option in audit.tables["AUC under each export option"][1:]
        )
        print_row(
            "Control" if is_control else "Trees",
            seed,
            *(f"{found.auc:.3f}, {found.tpr_at_1pct_fpr:.1%}" for found in shown),
            *(f"{auc:.3f}" for auc in limited),
        )


def recommender() -> None:
    audit = audits.audit_recommender(*interactions())
    randomised = audit.tables["AUC by setting"][1]
    print_header("Attack", "As served", "With popularity randomisation")
    for name, finding in audit.attacks.items():
        print_row(name.capitalize(), with_interval(finding), f"{randomised[name]:.3f}")
    hit_rates = (f"{setting['others']:.3f}" for setting in audit.tables["Hit rate at 100"])
    print_row("*The hit rate for non-members*", *hit_rates)


def print_control(name: str, draws: list[audits.Audit]) -> None:
    alarms = sum(any(attack.interval[0] > 0.5 for attack in audit.attacks.values()) for audit in draws)
    print_row(name, f"{np.mean([audit.auc for audit in draws]):.3f}", f"{alarms} of {len(draws)}")


def controls() -> None:
    task = Task.of(ADULT, "income", positive=">50K")
    model = ObservedModel(table_blueprint(MODEL, task, task.split(0)), task.split(0), guards.make("none"), 0)
    log = interactions()
    popular = np.argsort(-np.bincount(log[1]))[:100].tolist()
    random_properties, random_members = [], []
    for seed in range(20):
        coin = np.random.default_rng(seed).random(ADULT.rows) < 0.5
        random_properties.append(audits.audit_property(model.observe, coin))
        users = np.random.default_rng(seed).permutation(np.unique(log[0]))[:200].tolist()
        lists = dict.fromkeys(users, popular)
        random_members.append(audits.audit_recommender(*log, lists=lists, members=users[:100]))
    print_header("Control", "Strongest attack's mean AUC", "False alarms")
    print_control("A property drawn at random", random_properties)
    print_control("Members drawn at random, and one list for all", random_members)


for name in sys.argv[1:]:
    {part.__name__: part for part in (properties, membership, recommender, controls)}[name]()
