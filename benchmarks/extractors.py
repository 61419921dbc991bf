"""TIPRDC on images and text: `extractors.py faces|reviews`. Figures are the best fresh model's AUC."""

import csv
import gzip
import io
import os
import sys
import tarfile
from pathlib import Path

import keras
import numpy as np
from markdown_table import print_header, print_row
from PIL import Image

from tf_labelguard import tiprdc
from tf_labelguard.tiprdc import TIPRDC, Recipe, baselines

DATA = Path(os.environ["LABELGUARD_DATA"])


def compare(
    x: np.ndarray, dense: np.ndarray, u: np.ndarray, y: np.ndarray, models: dict[str, TIPRDC], **fit: int
) -> None:
    """The baselines work on `dense`. The test rows are the last quarter."""
    train, test = np.split(np.random.default_rng(0).permutation(len(x)), [len(x) * 3 // 4])
    codes = baselines.encoder(dense, train, epochs=min(fit["epochs"], 30))
    shared = {
        "Raw": dense,
        "Noisy": baselines.noisy(dense),
        "DP": baselines.dp(dense, train),
        "Encoder": codes,
    }
    shared["Hybrid"] = baselines.hybrid(codes, train)
    for name, model in models.items():
        model.compile()
        model.fit(x[train], u[train], verbose=0, **fit)
        seeds = np.random.default_rng(0).integers(2**63, size=(len(x), 2))
        shared[name] = model.release()({"x": x, "noise_seed": seeds})["features"].numpy()
    are_images = x.ndim == 4
    print_header("Features", "Attacker", "Task", *["Reconstruction error"] * are_images)
    for name, z in shared.items():
        aucs = [max(tiprdc.judge(z[train], t[train], z[test], t[test]).values()) for t in (u, y)]
        rebuilt = ""
        if are_images and name.startswith(("Enc", "TIP")):
            rebuilt = f"{baselines.reconstruction_error(z, x, train, test):.2f}"
        print_row(name, f"{aucs[0]:.3f}", f"{aucs[1]:.3f}", *[rebuilt] * are_images)


def faces() -> None:
    with tarfile.open(DATA / "cmu-faces.tar.gz") as archive:
        files = {m.name: archive.extractfile(m).read() for m in archive if m.name.endswith("_4.pgm")}
    x = np.stack([np.asarray(Image.open(io.BytesIO(data))) for data in files.values()])[
        ..., None
    ] / np.float32(255)
    u = np.array(["sunglasses" in name for name in files], int)
    y = np.unique([name.split("_")[1] for name in files], return_inverse=True)[1]
    paper, default = Recipe.paper(pretrain_steps=80), Recipe(decay_steps=480, learning_rate=2e-3)
    networks = tiprdc.for_images(x.shape[1:], recipe=paper, scale=1 / 16, features=None)
    models = {
        "TIPRDC, as published": TIPRDC(*networks, budget=0.9, recipe=paper),
        "TIPRDC, default": TIPRDC(*tiprdc.for_images(x.shape[1:], scale=1 / 16, features=16), recipe=default),
    }
    compare(x, x, u, y, models, epochs=60, batch_size=64)


def reviews() -> None:
    with gzip.open(DATA / "clothing-reviews.csv.gz", "rt") as file:
        rows = [row for row in csv.DictReader(file) if row["Review Text"]][:12_000]
    texts = [f"{row['Title']} {row['Review Text']}" for row in rows]
    tokens = keras.layers.TextVectorization(500, output_sequence_length=32)
    tokens.adapt(texts)
    x = np.asarray(tokens(texts), np.int32)
    bags = np.zeros((len(x), 500), np.float32)
    np.put_along_axis(bags, x, 1, 1)
    u, y = np.array([[int(row["Age"]) >= 45, row["Recommended IND"] == "1"] for row in rows], int).T
    paper = Recipe.paper(pretrain_steps=35)
    default = Recipe(decay_steps=700)
    models = {
        "TIPRDC, as published": TIPRDC(
            *tiprdc.for_text(500, 32, recipe=paper, scale=0.05, features=None), budget=0.9, recipe=paper
        ),
        "TIPRDC, default": TIPRDC(*tiprdc.for_text(500, 32, scale=0.16), recipe=default),
    }
    compare(x, bags, u, y, models, epochs=10, batch_size=128)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        keras.utils.set_random_seed(0)
        {"faces": faces, "reviews": reviews}[name]()
