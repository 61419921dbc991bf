"""What `fit` has, over the network: the monitor, early stopping, weights, several outputs and users."""

import json
import urllib.request
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pytest
from party_support import (
    WIDTH,
    Active,
    Killed,
    Partner,
    free_address,
    kill_at,
    reports,
    rows,
    run_both,
    small_head,
)
from sklearn.metrics import roc_auc_score

import tf_labelguard as lg
from tf_labelguard._base._errors import InputError

pytestmark = pytest.mark.usefixtures("no_exports")


def still():
    """With it a row's gradient stays a fixed function of the label that the guard used."""
    return keras.optimizers.SGD(0.0)


def write_files(data):
    for side, column in (("active", "y"), ("passive", "x")):
        lines = (f"order-{each},{value * 1}\n" for each, value in zip(data["id"], data[column], strict=True))
        Path(f"{side}.csv").write_text(f"id,{column}\n" + "".join(lines))


@pytest.mark.long
def test_the_command_reports_to_both_sinks_and_a_breach_publishes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_files(rows(4000))
    address, scraped, close = free_address(), [], lg.monitor.PrometheusSink.close

    def scrape(sink):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        scraped.append(direct.open(f"http://{address}/metrics").read().decode())
        close(sink)

    flags = [
        "--label=y",
        "--guard=none",
        "--max-leak=0.7",
        "--json-lines=leaks.jsonl",
        f"--prometheus={address}",
    ]
    with mock.patch.object(lg.monitor.PrometheusSink, "close", scrape), pytest.warns(RuntimeWarning):
        assert run_both([*flags, "--batch-size=256"]) == (1, 2)
    assert "labelguard_over_budget 1.0" in scraped[0]
    assert json.loads(Path("leaks.jsonl").read_text().splitlines()[-1])["over_budget"]
    assert "The run failed at the active party" in capsys.readouterr().err
    assert not list(Path().glob("*/model/*"))


@pytest.mark.long
def test_training_stops_early_on_all_sides_and_stays_stopped_after_kills(tmp_path):
    options = {"guard": "label-dp:1", "epochs": 9, "patience": 2, "checkpoint_every": 3}
    for moment in (7, 15):  # In the second epoch, and just after the stop.
        with Active(tmp_path / "active", optimizer=still(), **options) as active, pytest.raises(Killed):
            active.connect(tmp_path / "passive", optimizer=still(), on_step=kill_at(moment))
    with Active(tmp_path / "active", optimizer=still(), **options) as active:
        theirs, ours = active.connect(tmp_path / "passive", optimizer=still()), active.result()
    assert (ours["settings"]["epochs"], ours["steps"], theirs["steps"]) == (3, 12, 12)  # No epoch gains.
    assert ours["privacy"]["epsilon"] == 1


@pytest.mark.long
def test_no_true_label_decides_when_training_stops(tmp_path):
    def transcript(labels, **options):
        keras.utils.set_random_seed(0)
        options |= {"guard": "label-dp:1", "epochs": 30, "patience": 1, "seed": 0}
        with Active(
            tmp_path, {**rows(), "y": labels}, optimizer=keras.optimizers.Adam(0.3), **options
        ) as active:
            (partner := Partner(active)).finish()
            assert active.result()["settings"]["epochs"] < 30
        return [reply.SerializeToString() for reply in partner.replies[1:]]

    # The first reports stand, so only the true labels differ.
    assert transcript(rows()["y"]) == transcript(~rows()["y"], run_name="flipped")


@pytest.mark.parametrize("kind", ["public", "private"])
def test_only_public_weights_shape_the_gradient_under_a_proof(tmp_path, kind):
    data = {**rows(), "clicked": np.arange(640) % 2}
    with Active(tmp_path, data, guard="label-dp:1", weight="clicked", sample_weights=kind) as active:
        received = Partner(active).finish()
    silent = {each for each, gradient in received.items() if not gradient.any()}
    assert silent == ({each for each in received if each % 2 == 0} if kind == "public" else set())


def test_a_public_output_is_learnt_as_it_is_beside_a_guarded_one(tmp_path):
    cut = keras.Input([WIDTH])
    nothing = keras.layers.Dense(1)(0 * cut)
    head = keras.Model(cut, {"clicked": cut[:, :1] + nothing, "sale": cut[:, -1:] + nothing})
    data = {**rows(2000), "clicked": np.arange(2000) % 2}
    with pytest.raises(InputError, match="are all guarded"):
        Active(tmp_path, data, head).__enter__()
    with Active(tmp_path, data, head, guard="label-dp:1", public=["clicked"], batch_size=512) as active:
        received = Partner(active, data["id"]).finish()
        result = active.result()
    assert all((gradient[0] < 0) == each % 2 for each, gradient in received.items())
    kept = np.mean([report == data["y"][each] for each, report in reports(received).items()])
    assert kept == pytest.approx(0.731, abs=0.06)
    assert (result["privacy"]["public"], result["privacy"]["epsilon"]) == (["clicked"], 1)
    assert list(result["runs"][0]["other_outputs"]) == ["clicked"]


@pytest.mark.long
@pytest.mark.parametrize(("users", "least", "most"), [("user", 0.6, 0.78), (None, 0.9, 1)])
def test_a_users_rows_over_two_days_stay_within_the_name(tmp_path, users, least, most):
    secret, heard = np.arange(4000) % 2, np.zeros(4000)
    for day in range(2):
        user, head = np.arange(16_000) % 4000, small_head()
        head.set_weights([0 * weights for weights in head.get_weights()])
        data = {
            "id": np.arange(16_000) + 16_000 * day,
            "user": [f"user-{each}" for each in user],
            "y": secret[user],
        }
        with Active(
            tmp_path, data, head, guard="label-dp:1", users=users, batch_size=4096, optimizer=still()
        ) as active:
            for each, gradient in Partner(active, data["id"]).finish().items():
                heard[each % 4000] -= np.sign(gradient[-1])
            privacy = active.result()["privacy"]
    assert least < roc_auc_score(secret, heard) <= most
    assert (privacy["epsilon"], "user" in privacy["unit"]) == (1, users is not None)
