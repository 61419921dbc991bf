import io
import zipfile

import numpy as np
import pytest
from attacks.stand_ins import World, pure_noise

from tf_labelguard._base._errors import InputError
from tf_labelguard.audits._gradients import audit_gradients

GOOD = {"gradients": np.eye(4), "labels": np.array([0, 1, 0, 1])}


def test_the_headline_leaves_out_embedding_and_informed_attacks(tmp_path):
    world = World(signal=4)
    rows = world.draw(1500)
    del rows["canaries"]
    np.savez(tmp_path / "dump.npz", gradients=pure_noise(rows, world.rng), **rows)
    document = audit_gradients(tmp_path / "dump.npz").document()
    assert document["auc"] == document["leak_auc"][document["attack"]] < 0.6
    assert document["leak_auc"]["embedding"] > 0.8


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"arr_0": np.eye(4)}, "no array named gradients or labels; it holds 'arr_0'"),
        ({**GOOD, "labels": np.zeros(4)}, "both classes"),
        ({**GOOD, "labels": np.zeros(3)}, "3 rows"),
        ({**GOOD, "gradients": np.full((4, 2), np.nan)}, "NaN or infinity"),
        ({**GOOD, "gradients": np.zeros((4, 2), "V2")}, "float32"),
        ({"gradients": np.zeros((0, 2)), "labels": np.zeros(0)}, "both classes"),
    ],
)
def test_bad_arrays(tmp_path, arrays, message):
    np.savez(tmp_path / "dump.npz", **arrays)
    with pytest.raises(InputError, match=message):
        audit_gradients(tmp_path / "dump.npz")


def test_objects_are_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "loaded").touch, ()

    np.savez(tmp_path / "dump.npz", **GOOD, ids=np.array([Marker()] * 4))
    with pytest.raises(InputError, match="Python objects"):
        audit_gradients(tmp_path / "dump.npz")
    assert not (tmp_path / "loaded").exists()


def test_bad_files(tmp_path):
    whole = io.BytesIO()
    np.savez_compressed(whole, **GOOD)
    (tmp_path / "cut.npz").write_bytes(whole.getvalue()[:-30])
    (tmp_path / "empty.npz").touch()
    np.save(tmp_path / "single.npy", np.eye(4))
    with zipfile.ZipFile(tmp_path / "text.npz", "w") as archive:
        for name in GOOD:
            archive.writestr(f"{name}.npy", "1,2,3")
    for name, message in {
        "missing.npz": "No such file",
        ".": "folder",
        "cut.npz": "cut short",
        "empty.npz": "not a .npz",
        "single.npy": "not a .npz",
        "text.npz": "damaged",
    }.items():
        with pytest.raises(InputError, match=message):
            audit_gradients(tmp_path / name)
