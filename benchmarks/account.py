"""The guards with a proof over a year, by user, and beside our own features: `account.py year|users|own`."""

import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import numpy as np
from markdown_table import print_header, print_row
from scipy.special import expit

import tf_labelguard as lg
from tf_labelguard.privacy._opening import open_account, throwaway_key
from tf_labelguard.privacy._randomized_response import Mechanism, Reporter
from tf_labelguard.privacy._rows import Rows

TOKENS = {"ad": 2000, "site": 500, "region": 200, "segment": 50, "hour": 24, "device": 6}
USERS_OWN = ("region", "segment", "device")


def log(rows: int, seed: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """About 1% positives and three rows a user. A user has some columns, and a liking of their own."""
    rng, effects = np.random.default_rng(seed), np.random.default_rng(0)
    users = rng.integers(int(rows / 2.82), size=rows)
    features, logits = {"id": seed * 10**9 + np.arange(rows), "user": users}, rng.normal(0, 0.5, rows)[users]
    for name, size in TOKENS.items():
        column = (size * rng.random(rows) ** 2).astype(np.int64)
        features[name] = column[users] if name in USERS_OWN else column
        logits += effects.normal(0, 0.45, size)[features[name]]
    return features, (rng.random(rows) < expit(logits - logits.mean() - 5.2)).astype("float32")


def protected(**options: object) -> "lg.SplitModel":
    import keras

    keras.utils.set_random_seed(0)
    inputs = {name: keras.Input([], dtype="int64", name=name) for name in TOKENS}
    tables = [keras.layers.Embedding(size, 1, "zeros")(inputs[name]) for name, size in TOKENS.items()]
    cut = keras.layers.Add(name="cut")(tables)
    plain = keras.Model(inputs, keras.layers.Dense(1, kernel_initializer="ones")(cut) - 4.6)
    model = lg.protect(plain, cut="cut", ids="id", **options)
    model.compile(keras.optimizers.Adagrad(0.1, 1e-6), keras.losses.BinaryCrossentropy(from_logits=True))
    return model


def report_a_day(key: Path, day: int) -> None:
    account, reporter = open_account(key), Reporter(Mechanism(1.0, ((1, 2),), "label", 0))
    for ids in np.split(day * 10**9 + np.arange(10**6), 1000):
        reporter.reports(account, 1.0, ids[:, None] % 2, Rows.named({"ids": ids}, len(ids)))
    account.sync()


def fit_a_day(key: Path, day: int) -> None:
    protected(key_file=key).fit(*log(10**6, day), batch_size=1000, verbose=0)


def pool_a_day(key: Path, day: int) -> None:
    features, labels = log(10**5, day)
    groups = {name: features[name] for name in TOKENS}
    lg.pool_labels(groups, labels, sum_kl=0.758, ids=features["id"], key_file=key)


def in_a_new_process(work: Callable[[Path, int], None], key: Path, day: int) -> np.ndarray:
    """Its processor seconds after the package's import, and its peak memory in MB."""
    printed = subprocess.check_output([sys.executable, __file__, work.__name__, str(key), str(day)])
    return np.array(printed.split(), float)


def year() -> None:
    def compare(name: str, early: np.ndarray, late: np.ndarray) -> None:
        print_row(
            name,
            *(
                f"{float(f'{a:.3g}'):,g}, {float(f'{b:.3g}'):,g} ({b / a:.2f}x)"
                for a, b in zip(early, late, strict=True)
            ),
        )

    print_header("A day's work", "Processor seconds", "Peak memory, MB")
    with throwaway_key(0) as key:
        early = [in_a_new_process(report_a_day, key, day) for day in range(1, 10)]
        early_fit = in_a_new_process(fit_a_day, key, 10)
        # Days 11 to 180 go in as random entries, ten days at a time.
        with open_account(key).locked() as account:
            for seed in range(17):
                names = np.random.default_rng(seed).integers(2**63, size=10**7, dtype=np.uint64)
                account.record(names, np.full(len(names), account.ledger.journal_entries()[0, 1]))
        late = [in_a_new_process(report_a_day, key, day) for day in range(181, 200)]
        compare("Label DP, `fit`: days 10 and 200", early_fit, in_a_new_process(fit_a_day, key, 200))
        compare("Its account alone: days 6 to 9, and 184 to 199", np.mean(early[5:], 0), np.mean(late[3:], 0))
    with throwaway_key(0) as key:
        measured = []
        for day in range(1, 201):
            if day in (40, 200):
                measured.append(in_a_new_process(pool_a_day, key, day))
            else:
                with mock.patch("tf_labelguard.pooling._pool.fit", lambda _: lambda groups: np.zeros(1)):
                    pool_a_day(key, day)
        compare("`pool_labels`: days 40 and 200", *measured)


def by_user() -> None:
    import keras
    from sklearn.metrics import roc_auc_score

    def attack(guard: str, **names: np.ndarray) -> float:
        """On the sum of each user's gradients. All 8 rows share a label, and each user is a group."""
        head = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, kernel_initializer="ones")])
        labels, total = (owners % 2).astype("float32"), np.zeros(owners.max() + 1)
        with throwaway_key(0) as key:
            party = lg.ActiveParty(head, guard=guard, key_file=key, optimizer=keras.optimizers.SGD(0.0))
            for day in range(2):
                names |= {"ids": np.arange(len(owners)) + day * len(owners)}
                names |= {"groups": owners} if party.guard.needs_groups else {}
                party.prepare(lambda batch=(labels, names): [batch])
                np.add.at(total, owners, -party.train_step(0 * labels[:, None], labels, **names)[:, 0])
        return float(roc_auc_score(np.arange(len(total)) % 2, total))

    def test_auc(guard: str, **options: object) -> float:
        with throwaway_key(0) as key:
            model = protected(guard=guard, key_file=key, **options)
            model.fit(features, labels, batch_size=8192, epochs=3, verbose=0)
        return float(roc_auc_score(truth, model.predict(unseen, batch_size=10**5, verbose=0)))

    owners = np.arange(200_000).repeat(4)
    (features, labels), (unseen, truth) = log(10**6, 1), log(300_000, 2)
    best = test_auc("none")
    print_header("Guard", "Unit", "Attack on a user", "Test AUC", "Gain kept")
    print_row("`none`", "", "", f"{best:.3f}", "100%")
    for guard, options in (("pooled:0.758", {"groups": [*TOKENS]}), ("label-dp:1", {})):
        for unit, names in (("example", {}), ("user", {"users": "user"})):
            auc, leak = test_auc(guard, **options, **names), attack(guard, **dict.fromkeys(names, owners))
            print_row(f"`{guard}`", unit, f"{leak:.3f}", f"{auc:.3f}", f"{(auc - 0.5) / (best - 0.5):.0%}")


def own_features() -> None:
    """On Adult, the partner knows one of our columns for half of the rows, and predicts it for the others."""
    import keras
    from public_data import adult
    from sklearn.ensemble import HistGradientBoostingClassifier
    from sklearn.metrics import roc_auc_score

    table, our_names = adult(), ["marital-status", "education-num", "age"]
    labels = lg.tabular.binary_labels(table, "income", ">50K").values.astype("float32")[:, None]
    rows = np.arange(table.rows)

    def encoded(names: list[str]) -> np.ndarray:
        encoder = lg.tabular.Encoder.fit(table, names, rows)
        features = encoder.transform(table)
        return np.hstack([np.eye(encoder.vocabulary_size, dtype="f")[features.ids].sum(1), features.numeric])

    theirs, ours = encoded(["workclass", "race", "native-country", "fnlwgt"]), encoded(our_names)

    def last_gradients(key: Path, shadow_inputs: list[str]) -> np.ndarray:
        keras.utils.set_random_seed(0)
        x, own = keras.Input(theirs.shape[1:], name="theirs"), keras.Input(ours.shape[1:], name="ours")
        hidden = keras.layers.Concatenate()([keras.layers.Dense(16, "relu", name="cut")(x), own])
        plain = keras.Model([x, own], keras.layers.Dense(1)(keras.layers.Dense(32, "relu")(hidden)))
        model = lg.protect(plain, cut="cut", shadow_inputs=shadow_inputs, key_file=key)
        active, passive = lg.ActiveParty(model), lg.PassiveParty(model)
        for _ in range(4):
            sent = []
            for batch in np.array_split(rows, table.rows // 512):
                sent.append(
                    active.train_step(
                        passive.embed(theirs[batch]), labels[batch], features=ours[batch], ids=batch
                    )
                )
                passive.apply(sent[-1])
        return np.concatenate(sent)

    with throwaway_key(0) as key:
        reports = lg.randomize_labels(epsilon=1, ids=0, key_file=key)([rows], keras.ops.array(labels))[1]
        evidence = [reports, last_gradients(key, []), last_gradients(key, ["ours"])]
    print_header("Our column", "From the reports alone", "From the gradients", "With `shadow_inputs`")
    for name in our_names:
        values = np.unique(lg.tabular.raw_columns(table, [name], rows)[name], return_inverse=True)[1]
        secret, known = values > np.median(values), rows % 2 == 0
        aucs = []
        for features in (np.hstack([theirs, each]) for each in evidence):
            learner = HistGradientBoostingClassifier(max_iter=60, random_state=0).fit(
                features[known], secret[known]
            )
            aucs.append(roc_auc_score(secret[~known], learner.predict_proba(features[~known])[:, 1]))
        print_row(f"`{name}`", *(f"{auc:.3f}" for auc in aucs))


if len(sys.argv) == 4:
    start = time.process_time()
    globals()[sys.argv[1]](Path(sys.argv[2]), int(sys.argv[3]))
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    print(time.process_time() - start, int(peak.split()[1]) / 1024)
else:
    {"year": year, "users": by_user, "own": own_features}[sys.argv[1]]()
