"""Whatever happens to a key, the draws that a partner can tell apart cost no more than is stated or named."""

import contextlib
import queue
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from party_support import without_exports
from reports import reading_party, sent, soft_labels, tapped_model, tapped_partner, unit_head
from scipy.stats import spearmanr

import tf_labelguard as lg
from tf_labelguard.pooling import bounds

# The steady rows never convert, and tell one draw from another. Both blocks have the same users.
BLOCK, STEADY = 256, 160
ROWS = np.arange(BLOCK)
SUM_KL, RAISED_CAP = 0.758, 40.0
NAMED = {"label-dp:1": 1.0, f"pooled:{SUM_KL}": bounds(SUM_KL).epsilon}


def through_protect(guard, data, labels, options):
    names = {role: column for role, column in (("users", "user"), ("groups", "token")) if column in data}
    model, tap = tapped_model(guard=guard, **names, **options)
    try:
        model.fit(data, labels, batch_size=BLOCK // 2, verbose=0)
    except ValueError:
        assert not tap.heard() or guard == "label-dp:1"  # That is refused at the first row that costs more.
        if not tap.heard():
            raise
    return tap.received(BLOCK)


def through_active_party(guard, data, labels, options):
    party, users = reading_party(guard=guard, **options), {"users": data["user"]} if "user" in data else {}
    if "token" in data:
        return soft_labels(party, labels, data["id"].astype(str), {"token": data["token"]}, **users) - 0.5
    return -sent(party, labels, data["id"].astype(str), **users)


def through_a_pipeline(guard, data, labels, options):
    if "token" in data:
        users = {"users": data["user"]} if "user" in data else {}
        return (
            lg.pool_labels(
                {"token": data["token"]}, labels, sum_kl=SUM_KL, ids=data["id"], **users, **options
            )
            - 0.5
        )
    randomize = lg.randomize_labels(
        epsilon=1, ids="id", **{"users": "user"} if "user" in data else {}, **options
    )
    (kept, reports), received = (
        randomize(tf.nest.map_structure(tf.constant, data), tf.constant(labels)),
        np.zeros(BLOCK),
    )
    received[kept["row"]] = reports - 0.5
    return received


def through_serve(guard, data, labels, options):
    (partner, tap), ports = tapped_partner(), queue.Queue()
    users, groups = (
        {"users": "user"} if "user" in data else {},
        {"groups": ["token"]} if "token" in data else {},
    )
    model = lg.SplitModel(
        tapped_partner()[0], unit_head(), guard=guard, ids="id", **users, **groups, **options
    )

    def arguments(folder):
        still = keras.optimizers.SGD(0.0)
        return {"ids": "id", "plaintext": True, "timeout": 20, "optimizer": still, "out": folder, **groups}

    with without_exports(), tempfile.TemporaryDirectory() as out, ThreadPoolExecutor() as pool:
        ours = {"label": "y", "epochs": 1, "address": "127.0.0.1:0", "on_listen": ports.put, **users}
        served = pool.submit(lg.parties.serve, model, {**data, "y": labels}, **ours, **arguments(f"{out}/a"))
        served.add_done_callback(lambda _: ports.put(None))
        if port := ports.get():
            with contextlib.suppress(ValueError):
                lg.parties.connect(partner, data, address=f"127.0.0.1:{port}", **arguments(f"{out}/p"))
        if not tap.heard():
            served.result()
    return tap.received(BLOCK)


ROUTES = [through_protect, through_active_party, through_a_pipeline, through_serve]


class History(RuleBasedStateMachine):
    @initialize(by_user=st.booleans())
    def begin(self, by_user):
        self.temporary = tempfile.TemporaryDirectory()
        self.key = Path(self.temporary.name) / "labels.key"
        self.account, self.backup = Path(f"{self.key}.account"), self.key.with_name("backup")
        self.by_user, self.labels = by_user, np.zeros((2, BLOCK), "float32")
        self.labels[:, STEADY::4] = 1
        self.draws = {(guard, block): [] for guard in NAMED for block in range(2)}
        self.paid_for, self.is_whole, self.cap, self.stated = set(), True, 0.0, 0.0

    @rule(
        routes=st.lists(st.sampled_from(ROUTES), min_size=1, max_size=2, unique=True),
        guard=st.sampled_from([*NAMED]),
        block=st.integers(0, 1),
        revision=st.sampled_from([0, 0, 1]),
        raises_cap=st.booleans(),
    )
    def train(self, routes, guard, block, revision, raises_cap):
        data = {"row": ROWS, "id": ROWS + block * BLOCK}
        data |= ({"user": ROWS} if self.by_user else {}) | (
            {"token": data["id"]} if "pooled" in guard else {}
        )
        options = {"key_file": self.key, "revision": revision} | (
            {"max_epsilon": RAISED_CAP} if raises_cap else {}
        )
        for route in routes:
            try:
                received = route(guard, data, self.labels[block], options)
            except (ValueError, tf.errors.InvalidArgumentError) as error:
                is_free = (guard, block, revision) in self.paid_for
                assert not self.is_whole or (not raises_cap and not is_free and "max_epsilon" in str(error))
                continue
            self.cap = max(self.cap, RAISED_CAP if raises_cap else NAMED[guard])
            self.stated = lg.LabelDP(epsilon=1, key_file=self.key).spent_epsilon
            self.see(guard, self.draws[guard, block], received)
            if (
                route is not through_serve and received.all() and not self.by_user
            ):  # A party holds some rows out.
                self.paid_for.add((guard, block, revision))

    @staticmethod
    def see(guard, draws, received):
        """A row that got 0 was not sent, and rows that all got one soft label were not counted."""
        if guard == "label-dp:1":
            received = np.sign(received)
        else:
            _, places, counts = np.unique(received, return_inverse=True, return_counts=True)
            received = received * (counts[places] < 10)
        for earlier in draws:
            (both,) = np.nonzero(earlier * received)
            steady = both[both < STEADY]
            if len(steady) < 20 or spearmanr(earlier[steady], received[steady]).statistic > 0.9:
                assert guard != "label-dp:1" or (earlier == received)[both].all(), "a changed label shows"
                earlier[:] = np.where(received, received, earlier)
                return
        draws.append(received)

    @rule(seed=st.integers(0, 99))
    def convert_late(self, seed):
        self.labels[:, STEADY:][np.random.default_rng(seed).random((2, BLOCK - STEADY)) < 0.3] = 1

    @precondition(lambda self: self.is_whole and self.account.exists())
    @rule()
    def back_up(self):
        shutil.rmtree(self.backup, ignore_errors=True)
        shutil.copytree(self.account, self.backup)

    @precondition(lambda self: self.backup.exists())
    @rule()
    def roll_back(self):
        shutil.rmtree(self.account, ignore_errors=True)
        shutil.copytree(self.backup, self.account)
        self.is_whole = False

    @precondition(lambda self: self.is_whole and self.account.exists())
    @rule(pattern=st.sampled_from(["*", "*.json", "*.journal", "pooled"]))
    def lose_files(self, pattern):
        for path in self.account.glob(pattern):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
            self.is_whole = False

    @precondition(lambda self: not self.is_whole)
    @rule()
    def start_anew(self):
        shutil.rmtree(self.account)
        lg.privacy.start_account(self.key, epsilon=0)
        self.paid_for, self.is_whole = set(), True

    @invariant()
    def every_draw_is_stated_and_allowed(self):
        counts = np.zeros((2, BLOCK, len(NAMED)), int)
        for (guard, block), draws in self.draws.items():
            counts[block, :, [*NAMED].index(guard)] = sum(draw != 0 for draw in draws)
        for reports, releases in np.unique(counts.sum(axis=0) if self.by_user else np.vstack(counts), axis=0):
            given = bounds(releases * SUM_KL, float(reports)).epsilon if releases else reports
            assert given <= self.stated + 1e-6 and given <= self.cap + 1e-6


@pytest.mark.long
class TestHistory(History.TestCase):
    settings = settings(
        max_examples=12,
        stateful_step_count=12,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
