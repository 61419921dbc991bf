"""Parties whose IDs differ."""

import contextlib
import hashlib
import select
import socket
import threading
from unittest import mock

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from party_support import WIDTH, Active, Partner, numbers_of, reports, rows

from tf_labelguard._base._errors import InputError
from tf_labelguard.parties.matching import _intersection
from tf_labelguard.parties.wire import _protocol

pytestmark = pytest.mark.usefixtures("no_exports")


@contextlib.contextmanager
def tapped(active):
    """Puts a relay in front of the active party, and yields the bytes that pass in each direction."""
    heard, stop = [bytearray(), bytearray()], threading.Event()
    host, port = active.address.split(":")

    def relay():
        with server.accept()[0] as near, socket.create_connection((host, int(port))) as far:
            while not stop.is_set():
                for line in select.select([near, far], [], [], 0.1)[0]:
                    if not (data := line.recv(2**16)):
                        return
                    heard[line is far] += data
                    (far if line is near else near).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as server:
        active.address = f"127.0.0.1:{server.getsockname()[1]}"
        threading.Thread(target=relay, daemon=True).start()
        yield heard
        stop.set()


def named(data):
    return {**data, "id": np.array([f"customer-{each}" for each in data["id"]])}


def forms_on_the_wire(ids, heard):
    """The IDs, plain hashes of them, or their unblinded points, that a listener could recognise."""
    forms = []
    for text, number in zip(map(str.encode, ids), numbers_of(ids), strict=True):
        for plain in (text, number.tobytes()):
            hashes = [
                hashlib.new(name, plain).digest() for name in ("md5", "sha1", "sha256", "sha512", "blake2b")
            ]
            hashes.append(_intersection._point(plain))
            forms += [plain, *(each[:8] for each in hashes), *(each.hex().encode()[:16] for each in hashes)]
    return [form for form in forms if any(form in direction for direction in heard)]


@pytest.mark.long
@pytest.mark.parametrize("counts", [(700, 300), (300, 700)])
def test_an_intersection_trains_on_the_common_rows_and_shows_no_other(tmp_path, counts):
    ours, theirs = named(rows(counts[0])), named(rows(counts[1], first=counts[0] - 250))
    with (
        mock.patch.object(_intersection, "CHUNK", 128),
        Active(tmp_path / "active", ours, match="intersect") as active,
        tapped(active) as heard,
    ):
        result = active.connect(tmp_path / "passive", theirs, match="intersect")
        assert result["rows_matched"] == active.result()["rows_matched"] == 250
    assert active.result()["positives"] == ours["y"][-250:].sum()
    assert min(map(len, heard)) > 32 * 300
    assert not forms_on_the_wire([*ours["id"][:-250], *theirs["id"][250:]], heard)


def test_the_tap_would_see_hashes_of_ids(tmp_path):
    data = named(rows(200))
    with Active(tmp_path, data, match="partner") as active, tapped(active) as heard:
        Partner(active, data["id"], match="partner")
    assert len(forms_on_the_wire(data["id"], heard)) >= 199


def test_a_file_of_nearly_only_positives_is_not_intersected(tmp_path):
    for labels in (np.arange(640) % 20 > 0, np.ones(640)):
        with pytest.raises(InputError, match=r"is the label.*match=partner"):
            Active(tmp_path, {**rows(), "y": labels}, match="intersect").__enter__()


def test_too_few_common_rows_end_both_sides(tmp_path):
    with Active(tmp_path, rows(200), match="intersect") as active:
        with pytest.raises(InputError, match=r"Only 0 rows matched.*spell"):
            Partner(active, [f"0{each}" for each in range(200)], match="intersect")
        with pytest.raises(InputError, match="Only 0 rows matched"):
            active.result()


def test_ids_written_as_floats_match_integers(tmp_path):
    with Active(tmp_path, {**rows(), "id": [f"{each}.0" for each in range(640)]}) as active:
        assert Partner(active, np.arange(640)).step(0)


def test_a_row_that_the_log_lacks_is_a_negative(tmp_path):
    converted = [3, 3, *range(100, 300), *range(5000, 5100)]  # One converted twice, and some are not theirs.
    with Active(tmp_path, {"id": converted}, label=None, match="partner", guard="none") as active:
        received = reports(Partner(active, match="partner").finish())
        result = active.result()
    assert received == {each: each in converted for each in received}
    assert (result["rows_matched"], result["positives"]) == (640, 201)


@pytest.mark.parametrize(
    ("match", "data", "notice"),
    [
        ("partner", {"id": [f"c{each}" for each in range(50)], "y": np.ones(50)}, "Only 0 of the log's 50"),
        ("partner", {"id": np.arange(640), "y": np.ones(640)}, "100% of the partner's rows"),
        ("partner", {"id": np.arange(50), "y": np.ones(50)}, None),
    ],
)
def test_the_label_holder_hears_of_a_match_that_looks_wrong_before_the_first_step(
    tmp_path, match, data, notice
):
    with Active(tmp_path, data, match=match) as active:
        Partner(active, match=match)
    assert [notice in each for each in active.notices] == ([True] if notice else [])


def test_a_log_whose_ids_were_rounded_is_refused(tmp_path):
    (tmp_path / "log.csv").write_text("id\n17\n1.15292E+18\n")
    pq.write_table(pa.table({"id": [17.0, 2.0**60]}), tmp_path / "log.parquet")
    for log in tmp_path.glob("log.*"):
        with pytest.raises(InputError, match="were rounded"):
            Active(tmp_path / "out", log, label=None, match="partner").__enter__()


@pytest.mark.long
def test_a_revision_mends_a_run_on_the_wrong_log_and_is_charged(tmp_path):
    def run(log, **options):
        with Active(
            tmp_path, {"id": log}, label=None, match="partner", guard="label-dp:9", **options
        ) as active:
            received = reports(Partner(active, match="partner", warm_start="warm_start" in options).finish())
            found = np.mean([report for each, report in received.items() if each < 200])
            return round(found), active.result()["privacy"]["epsilon"]

    assert run([f"c{each}" for each in range(200)]) == (0, 9)
    assert run(np.arange(200), run_name="mended") == (0, 9)
    assert run(np.arange(200), revision=1, max_epsilon=18, warm_start=True) == (1, 18)
    assert run(np.arange(200), warm_start=True) == (1, 18)  # The revision is kept.


def test_a_dry_run_counts_the_matches_and_spends_no_report(tmp_path):
    options = {"label": None, "match": "partner", "guard": "label-dp:9"}
    with Active(tmp_path, {"id": [f"c{each}" for each in range(200)]}, dry_run=True, **options) as active:
        with pytest.raises(InputError, match="dry run"):
            Partner(active, match="partner").step(0)
        assert (active.result()["rows_matched"], active.result()["positives"]) == (640, 0)
    with Active(tmp_path, {"id": np.arange(200)}, **options) as active:
        received = reports(Partner(active, match="partner").finish())
    assert np.mean([report == (each < 200) for each, report in received.items()]) > 0.98


def test_a_run_has_one_matching_also_across_restarts(tmp_path):
    def common(active, ids):
        """A partner that quits when it knows the intersection."""
        partner = Partner(active, ids, match="intersect", joins=False)
        partner.plan = partner.hello()
        partner.match()
        return len(partner.examples)

    for other_list in (np.arange(200, 400), np.arange(201)):
        with Active(tmp_path, rows(300), match="intersect") as active:
            assert common(active, np.arange(200)) == 200  # The same list again shows nothing new.
            with pytest.raises(InputError, match="one matching"):
                common(active, other_list)
    with (
        Active(tmp_path, rows(300), match="intersect") as active,
        pytest.raises(InputError, match="one matching"),
    ):
        common(active, np.arange(200, 400))
    with Active(tmp_path, rows(300), match="intersect", run_name="mended") as active:
        partner = Partner(active, np.arange(200, 400), match="intersect")
    with (
        Active(tmp_path, rows(300), match="intersect", run_name="mended") as active,
        pytest.raises(InputError, match="has no state"),
    ):
        Partner(active, match="intersect", declined_run=partner.plan.run)


@pytest.mark.parametrize("match", ["exact", "intersect"])
def test_no_label_decides_whether_the_active_party_listens(tmp_path, match):
    positives = [[], [0], [1], [2], range(320), *([range(640)] if match == "exact" else [])]
    for index, ids in enumerate(positives):
        with Active(
            tmp_path / str(index), {**rows(), "y": np.isin(np.arange(640), ids)}, match=match
        ) as active:
            assert active.address


@pytest.mark.long
def test_nothing_but_the_guards_output_depends_on_the_log(tmp_path):
    def transcript(name, log):
        with Active(tmp_path / name, log, match="partner", guard="frozen", seed=0) as active:
            (partner := Partner(active, match="partner")).finish()
            assert active.result()["rows_matched"] == 640
        for reply in partner.replies:
            if isinstance(reply, _protocol.Plan):
                reply.run = ""  # It is random.
        return [reply.SerializeToString() for reply in partner.replies], os_names(tmp_path / name)

    def os_names(out):
        return [path.name for path in out.glob("state/0*")]

    logs = {
        "empty": {"id": np.zeros(0, int), "y": np.zeros(0)},
        "all": {**rows(), "y": np.ones(640)},
        "others": rows(9000, first=500),
    }
    first, *others = (transcript(name, log) for name, log in logs.items())
    assert others == [first, first]


def test_own_features_are_refused_with_a_conversion_log(tmp_path):
    cut, own = keras.Input([WIDTH]), keras.Input([1], name="x")
    head = keras.Model([cut, own], keras.layers.Dense(1)(cut) + own)
    with pytest.raises(InputError, match=r"only for the rows.*'x'|'x'.*only for the rows"):
        Active(tmp_path, model=head, match="partner").__enter__()


@pytest.mark.long
def test_the_partners_new_rows_are_a_new_run_with_the_same_key(tmp_path):
    log, options, runs = {"id": np.arange(0, 900, 3)}, {"label": None, "match": "partner"}, []
    for first in (0, 0, 64):
        with Active(tmp_path / "active", log, guard="label-dp:1", **options) as active:
            runs.append(active.connect(tmp_path / "passive", rows(first=first), match="partner")["run"])
            assert (active.result()["run"], active.result()["privacy"]["epsilon"]) == (runs[-1], 1)
    assert runs[0] == runs[1] != runs[2]


def test_a_partner_cannot_trade_a_begun_run_for_fresh_noise(tmp_path):
    with Active(tmp_path, match="partner") as active:
        (partner := Partner(active, match="partner")).step(0)
        with pytest.raises(InputError, match="has no state"):
            partner.hello(declined_run=partner.plan.run)
    with Active(tmp_path, match="partner") as active, pytest.raises(InputError, match="has no state"):
        Partner(active, match="partner", declined_run=partner.plan.run)


def test_matching_begins_again_after_a_restart(tmp_path):
    with Active(tmp_path, match="partner") as active:
        Partner(active, match="partner").finish()
        active.result()
    with Active(tmp_path, match="partner") as active, pytest.raises(InputError, match="Greet it again"):
        Partner(active, match="partner", matched_run="0123456789abcdef")  # Yesterday's run is not the answer.


def test_the_partners_ids_are_checked(tmp_path):
    def send(numbers, index=0):
        partner.chunk("Match", index=index, offer=np.array(numbers, "<u8").tobytes())

    with Active(tmp_path, match="partner") as active:
        partner = Partner(active, match="partner", joins=False)
        partner.plan = partner.hello(rows=200)
        for numbers, index, message in (
            ([7] * 200, 0, "ascend"),
            ([7], 0, "is due"),
            (range(200), 1, "is due"),
        ):
            with pytest.raises(InputError, match=message):
                send(numbers, index)
        with pytest.raises(InputError, match="Only 0 of 200"):
            partner.hello(matched_run=partner.plan.run)
        send(made_up := np.arange(200) * 5 + np.eye(200, dtype=int)[0])  # All but one are test rows.
        digest = hashlib.sha256(made_up.astype("<u8").tobytes()).digest()
        with pytest.raises(InputError, match="too uneven"):
            partner.hello(matched_run=partner.plan.run, ids_digest=digest)
