"""Images and text, from a file to a served model. The backbones have the real ones' files, and tiny sizes."""

import base64
import io
import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import urllib3
from exports import free_port, in_docker
from PIL import Image, ImageOps
from safetensors.numpy import save_file
from support import run_python

from tf_labelguard import serving, tiprdc
from tf_labelguard.cli import main
from tf_labelguard.tiprdc import _encodings, _images, _pretrained
from tf_labelguard.tiprdc._word_pieces import WordPieces

RNG = np.random.default_rng(0)
ROWS, WIDTH = 200, 16
PRIVATE, TASK = RNG.integers(2, size=(2, ROWS))
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "dress", "shirt", "good", "bad", "##es", "cafe", ",", "好"]
TEXTS = [f"{('Bad', 'Good')[y]}, {('shirt', 'dresses')[u]}" for u, y in zip(PRIVATE, TASK, strict=True)]
QUICK = {"private": "u", "task": "y", "budgets": [0.7], "steps": 200, "features": 4, "verbose": False}


def encoded(pixels, kind="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(np.uint8(pixels)).save(file, kind, **options)
    return file.getvalue()


def tiny_backbone(folder, kind):
    rng, layer = np.random.default_rng(0), "encoder.layer.0."
    if kind == "bert":
        dense = ["attention.self.query", "attention.self.key", "attention.self.value"]
        dense += ["intermediate.dense", "output.dense"]
        norms = ["embeddings.LayerNorm", f"{layer}attention.output.LayerNorm", f"{layer}output.LayerNorm"]
        sizes = {"word": len(WORDS), "position": 32, "token_type": 2}
        shapes = {f"embeddings.{name}_embeddings.weight": (size, WIDTH) for name, size in sizes.items()}
    else:
        dense = [*(f"attention.attention.{part}" for part in ("query", "key", "value")), "mlp.fc1", "mlp.fc2"]
        norms = ["layernorm", f"{layer}norm1", f"{layer}norm2"]
        shapes = {f"{layer}layer_scale{half}.lambda1": (WIDTH,) for half in (1, 2)}
        shapes |= {"embeddings.cls_token": (1, 1, WIDTH), "embeddings.position_embeddings": (1, 5, WIDTH)}
        shapes["embeddings.patch_embeddings.projection.weight"] = (WIDTH, 3, 2, 2)
        shapes["embeddings.patch_embeddings.projection.bias"] = (WIDTH,)
    for name in (*dense, "attention.output.dense"):
        shapes |= {f"{layer}{name}.weight": (WIDTH, WIDTH), f"{layer}{name}.bias": (WIDTH,)}
    weights = {name: rng.normal(0, 0.2, shape).astype("f") for name, shape in shapes.items()}
    for name in norms:
        weights |= {f"{name}.weight": np.ones(WIDTH, "f"), f"{name}.bias": np.zeros(WIDTH, "f")}
    config = {"model_type": kind, "hidden_act": "gelu", "hidden_size": WIDTH, "layer_norm_eps": 1e-6}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 32}
    folder.mkdir()
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({**config, "patch_size": 2, "image_size": 4}))
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n", "utf-8")
    (folder / "tokenizer_config.json").write_text("{}")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An image's red tells the private class, and its green the task."""
    folder, lines = tmp_path_factory.mktemp("records"), ["Photo file,review,u,y"]
    for row, (text, u, y) in enumerate(zip(TEXTS, PRIVATE, TASK, strict=True)):
        name, kind = (f"{row}.jpg", "JPEG") if row % 9 else (f"{row}.ppm", "PPM")
        (folder / name).write_bytes(
            encoded(RNG.integers(60, size=(9, 8 + row % 3, 3)) + np.array([90 * u, 150 * y, 0]), kind)
        )
        lines.append(f'{name},"{text}",{u},{y}')
    (folder / "rows.csv").write_text("\n".join(lines))
    return folder


@pytest.fixture(scope="module", params=["text", "image"])
def published(request, folder):
    """The extractor, its input's name, and more records than go through a backbone at once."""
    is_text = request.param == "text"
    name, backbone = (
        "review" if is_text else "Photo file",
        tiny_backbone(folder / f"{request.param}-backbone", "bert" if is_text else "dinov2"),
    )
    made = tiprdc.train(
        folder / "rows.csv", folder / request.param, **{request.param: name}, backbone=backbone, **QUICK
    )
    records = (
        TEXTS[:40] if is_text else [_images.read_image(path) for path in sorted(folder.glob("*.jpg"))[:40]]
    )
    return made, name, {name: records, "noise_seed": tiprdc.new_seeds(40)}


@pytest.mark.long
def test_it_hides_the_attribute_and_keeps_the_task(published):
    made, name, _ = published
    card = json.loads((made.path / "assets.extra/model_card.json").read_text())
    assert card["attacker_auc"] < 0.75 < 0.9 < min(card["task_auc"], card["raw"]["attacker_auc"])
    assert card["backbone"].endswith("-backbone") and card["inputs"].keys() == {name, "noise_seed"}
    heavy = ("MatMul", "Conv2D", "Einsum", "Softmax", "Erf", "Mean")
    assert not [op for op in card["host_ops"] or () if op.startswith(heavy)]
    assert (made.path / "assets.extra/tf_serving_warmup_requests").exists()


@pytest.mark.long
@pytest.mark.parametrize("server", ["labelguard", "docker"])
def test_it_is_served_over_rest_as_it_answers_in_python(published, server):
    made, name, rows = published
    ports, folder = {"grpc": free_port(), "rest": free_port()}, made.path.parent
    command = [
        sys.executable,
        "-m",
        "tf_labelguard",
        "serve",
        folder,
        f"--port={ports['grpc']}",
        f"--rest-port={ports['rest']}",
    ]
    if server == "docker":
        command = in_docker(folder, ports, batching="batching-backbone.config")
    expected, address = made.release(rows)["features"], f"127.0.0.1:{ports['rest']}"
    one = rows[name][0] if name == "review" else {"b64": base64.b64encode(rows[name][0]).decode()}
    with (
        subprocess.Popen(command) as process,
        serving.Client(address, folder.name, protocol="rest", timeout=300, retries=200) as client,
    ):
        try:
            np.testing.assert_allclose(client.predict(rows)["features"], expected, atol=1e-4)
            body = {"instances": [{name: one, "noise_seed": rows["noise_seed"][0].tolist()}]}
            reply = urllib3.request(
                "POST", f"http://{address}/v1/models/{folder.name}:predict", json=body, timeout=60
            )
            np.testing.assert_allclose(reply.json()["predictions"], expected[:1], atol=1e-4)
            if name != "review":
                with pytest.raises(serving.ServingError, match="not its path"):
                    client.predict({**rows, name: ["faces/1.jpg"] * 40})
        finally:
            process.terminate()


@pytest.mark.long
def test_it_loads_with_tensorflow_alone(published):
    made, name, rows = published
    code = f"""
import sys, tensorflow as tf
serve = tf.saved_model.load({str(made.path)!r}).signatures["serving_default"]
(key,) = set(serve.structured_input_signature[1]) - {{"noise_seed"}}
seed = tf.constant({rows["noise_seed"][:1].tolist()}, tf.int64)
print(serve(**{{key: tf.constant({rows[name][:1]!r})}}, noise_seed=seed)["features"].numpy().tolist())
assert "tf_labelguard" not in sys.modules"""
    np.testing.assert_allclose(json.loads(run_python(code)), made.release(rows)["features"][:1], atol=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("flag", ["--text=review", "--image=Photo file"])
def test_the_papers_networks_run_from_the_command(folder, tmp_path, flag):
    flags = [
        "--private=u",
        "--task=y",
        "--recipe=paper",
        "--lambda=0",
        "--steps=10",
        "--features=4",
        "--max-leak=1",
    ]
    assert main(["extractor", "train", str(folder / "rows.csv"), flag, *flags, f"--out={tmp_path}"]) == 0
    card = json.loads((tmp_path / "1/assets.extra/model_card.json").read_text())
    assert (list(card["inputs"]), card["recipe"]["name"]) == ([flag.split("=")[1]], "paper")


def test_any_keras_model_is_a_backbone(folder):
    paths, train = sorted(folder.glob("*.jpg"))[:40], np.arange(30)
    pixels = keras.Sequential([keras.Input([4, 4, 3]), keras.layers.Identity()], name="colours")
    words = keras.layers.TextVectorization(vocabulary=["good", "bad"], output_mode="multi_hot")
    bag = keras.Sequential([keras.Input([1], dtype="string"), words], name="words")
    for cells, backbone in ((paths, pixels), (TEXTS[:40], bag)):
        encoding = _encodings.encode_by_backbone("c", cells, train, backbone, verbose=False)
        assert (encoding.unprotected.shape, encoding.backbone) == ((40, 3), backbone.name)
        np.testing.assert_allclose(
            encoding.layer(tf.constant(encoding.records["c"])), encoding.x[:8], atol=1e-4
        )
    np.testing.assert_array_equal(encoding.unprotected[:, 1], TASK[:40])


@pytest.mark.parametrize(
    "content",
    [None, b"no image", encoded(RNG.integers(255, size=(99, 99, 3)))[:2000]],
    ids=["missing", "other", "cut"],
)
def test_a_missing_or_broken_image_is_named(folder, tmp_path, content):
    if content:
        (tmp_path / "bad.jpg").write_bytes(content)
    data = {"photo": [folder / "1.jpg"] * (ROWS - 1) + [tmp_path / "bad.jpg"], "u": PRIVATE, "y": TASK}
    with pytest.raises(ValueError, match=r"Cannot read the image .*bad\.jpg"):
        tiprdc.train(data, tmp_path / "out", image="photo", recipe="paper", **QUICK)


def test_images_as_people_save_them_give_the_same_pixels(tmp_path):
    pixels, exif = RNG.integers(255, size=(6, 6, 3)), Image.Exif()
    for orientation in range(1, 9):
        exif[0x112], exif.endian = orientation, "<>"[orientation % 2]
        turned = encoded(pixels, "PNG", exif=exif)
        upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(turned))))
        np.testing.assert_allclose(_images.decode(tf.constant([turned]), 6, 6)[0], upright, atol=1e-3)
    for mode, kind in (
        ("L", "PNG"),
        ("RGBA", "PNG"),
        ("P", "GIF"),
        ("CMYK", "JPEG"),
        ("L", "PPM"),
        ("RGB", "TIFF"),
    ):
        Image.new("L", (6, 6), 204).convert(mode).save(tmp_path / "image", kind)
        decoded = _images.decode(tf.constant([_images.read_image(tmp_path / "image")]), 3, 3)
        np.testing.assert_allclose(decoded, 204, atol=2)


def test_texts_are_cut_into_pieces_as_bert_cuts_them():
    pieces = WordPieces(WORDS, lower_case=True, most_tokens=8)
    cases = {
        "DRESSES,good": "dress ##es , good",
        "Caf\N{LATIN SMALL LETTER E WITH ACUTE}\N{NO-BREAK SPACE}cafe\N{COMBINING ACUTE ACCENT}": "cafe cafe",
        "dressy\tba\0d好": "[UNK] bad 好",
        "dress" + "es" * 50: "[UNK]",
        "bad " * 9: "bad " * 6,
        "": "",
    }
    for row, wanted in zip(pieces(tf.constant(list(cases))).numpy(), cases.values(), strict=True):
        assert [WORDS[number] for number in row[row >= 0]] == ["[CLS]", *wanted.split(), "[SEP]"]
    assert pieces(tf.constant([b"\xff"])).numpy().tolist() == [[2, 3]]


def test_a_backbone_of_another_kind_is_named(tmp_path):
    with pytest.raises(ValueError, match="Name a dinov2 model"):
        _pretrained.load_backbone(str(tiny_backbone(tmp_path / "bert", "bert")), reads_images=True)


def from_the_hub(name, **options):
    try:
        return _pretrained.load_backbone(name, **options)
    except ValueError as error:
        if "cannot be downloaded" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded")


@pytest.mark.long
def test_the_default_text_backbone_gives_what_its_onnx_copy_gives():
    backbone = from_the_hub(_pretrained.DEFAULT_TEXT_BACKBONE, reads_images=False)
    vectors = backbone(tf.constant(["The dress fits well, and I wear it every day.", "Padding " * 30]))
    np.testing.assert_allclose(vectors[0, :4], [-0.090388, 0.386007, 0.405661, 0.179305], atol=1e-4)


@pytest.mark.long
def test_the_default_image_backbone_tells_a_pattern_from_its_shade():
    backbone, (down, across) = (
        from_the_hub(_pretrained.DEFAULT_IMAGE_BACKBONE, reads_images=True),
        np.indices((112, 112)),
    )
    stripes, disc = across // 8 % 2, np.hypot(down - 56, across - 56) < 35
    images = [encoded(low + 120 * pattern) for pattern in (stripes, disc) for low in (20, 120)]
    likeness = np.corrcoef(backbone(tf.constant(images)))
    assert min(likeness[0, 1], likeness[2, 3]) > likeness[:2, 2:].max() + 0.2
