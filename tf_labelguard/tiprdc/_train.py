"""From records to a judged and published extractor."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from tf_labelguard import serving
from tf_labelguard._base import _checks
from tf_labelguard._base._errors import InputError, LimitExceeded
from tf_labelguard.serving._export import require_local
from tf_labelguard.serving._protocol import SEED_INPUT
from tf_labelguard.tabular import InputSpec, Table, class_labels, raw_columns, read_table, split_rows
from tf_labelguard.tabular._table import require_names
from tf_labelguard.tiprdc import _encodings, _images
from tf_labelguard.tiprdc._candidates import Sample
from tf_labelguard.tiprdc._codes import as_table
from tf_labelguard.tiprdc._noise import new_seeds
from tf_labelguard.tiprdc._trial import Trial

_MOST_ROWS = 200_000
_LEAST_CLASS_ROWS = 4  # Among the test rows, since the judge folds them in four.


@dataclass(frozen=True)
class Published:
    """An extractor that passed its judge.

    Attributes:
        release: Maps a dict of the inputs and `noise_seed` to `{"features": ...}`, as the export does.
        path: The new version's folder.
        result: The judge's figures, which the model card holds too.
    """

    release: keras.Model
    path: Path
    result: dict[str, Any]


class NotPublished(LimitExceeded):
    """The extractor leaks too much, has collapsed or has lost its task. `result` has the judge's figures."""

    def __init__(self, message: str, result: dict[str, Any]) -> None:
        super().__init__(message)
        self.result = result


def train(
    data: str | os.PathLike[str] | Mapping[str, ArrayLike] | Table,
    out: str | os.PathLike[str],
    *,
    private: str | Sequence[str],
    task: str,
    text: str | None = None,
    image: str | None = None,
    embeddings: str | None = None,
    backbone: str | os.PathLike[str] | keras.Model | None = None,
    recipe: str = "bottleneck",
    budgets: Sequence[float] | None = None,
    max_leak: float | None = None,
    features: int | None = None,
    steps: int | None = None,
    private_positive: str | None = None,
    positive: str | None = None,
    read_options: Mapping[str, Any] | None = None,
    seed: int = 0,
    verbose: bool = True,
) -> Published:
    """Trains an extractor that hides `private`, judges it, and exports it, or raises `NotPublished`.

    It reads the one column that `text`, `image` or `embeddings` names, or else all the other columns.

    Args:
        data: A file, or columns by name. The paths of images in a file start from its folder.
        out: The folder that gets a new numbered version.
        private: The columns to hide, of up to 50 classes each.
        task: A column that the features should predict. It is never trained on.
        text, image: A column of text, or of the paths of images. The export takes text or a file's bytes.
        embeddings: An entry of `data` with a vector for each record, which the export then takes.
        backbone: A BERT or DINOv2 model by its name on the Hugging Face hub or its folder; or any Keras model
            or `.keras` file that maps strings, or pixels from 0 to 255, to features.
        recipe: "bottleneck", "transport" or "paper".
        budgets: The values of lambda to try, from 0 (do not hide) to 1 (only hide).
        max_leak: Exports the least lambda whose attacker's AUC is within this. Without it, the limit is 0.75,
            and the lambda is the one nearest to 0.6 for a table, and to 0.45 otherwise.
        features, steps: The size of the output, and the length of each training.
        private_positive, positive: Makes `private` or `task` binary, as in ">=45" or "Dresses".
        read_options: How to read the file, as for `tabular.read_table`.

    Example:
        rng = np.random.default_rng(0)
        x = rng.normal(size=(300, 4))
        data = {"x": x, "group": x[:, 0] > 0, "bought": x[:, 1] > 0}
        options = {"embeddings": "x", "budgets": [0.7], "steps": 200}
        published = lg.tiprdc.train(data, "extractor", private="group", task="bought", **options)
        print(published.result["attacker_auc"], published.result["task_auc"])
    """
    names = list(dict.fromkeys([private] if isinstance(private, str) else private))
    _checks.at_most_one(text=text, image=image, embeddings=embeddings)
    source = text or image or embeddings
    if _checks.choice("recipe", recipe, ("bottleneck", "transport", "paper")) == "transport":
        if source:
            raise InputError("`recipe=transport` is for tables. Leave it out for text, images or embeddings.")
        if budgets or features:
            raise InputError("`recipe=transport` has no lambda and no number of `features`. Leave them out.")
        budgets = [1.0]
    if backbone is not None and (recipe == "paper" or not (text or image)):
        raise InputError("`backbone` needs `text` or `image`, and `recipe=paper` has networks of its own.")
    is_a_limit = max_leak is None or 0.5 <= max_leak <= 1
    if not is_a_limit or not all(0 <= budget <= 1 for budget in budgets or ()):
        raise InputError("Each lambda must be from 0 to 1, and `max_leak` from 0.5 to 1.")
    if task in names or source in (task, *names) or not names:
        raise InputError("A column is both `private` and `task`, or also the input. Choose different ones.")
    require_local(out)

    folder = Path()
    if isinstance(data, str | os.PathLike):
        file = Path(data).absolute()  # It may be a folder of parts, or a glob of them.
        folder = next(path for path in (file, *file.parents) if path.is_dir())
        as_text = {name: InputSpec("string") for name in (text, image) if name}
        data = read_table(data, inputs=as_text, **(read_options or {}))
    table, cells = _table_and_cells(data, [*names, task], source)
    inputs = [source] if source else [name for name in table.columns if name not in (*names, task)]
    if not inputs or SEED_INPUT in inputs:
        raise InputError(f"The extractor needs feature columns, and none may be named {SEED_INPUT}.")
    rows = np.random.default_rng(seed).permutation(table.rows)[:_MOST_ROWS]
    classes = {
        name: class_labels(table, name, private_positive, "`private`", "`private_positive`")[rows]
        for name in names
    }
    task_classes = class_labels(table, task, positive, "`task`", "`positive`")[rows]
    known = _training_rows([*classes.values(), task_classes])

    sampled = None if source else table.take(rows)
    if sampled is not None:
        encoding = _encodings.encode_table(sampled, inputs, known)
    elif embeddings:
        encoding = _encodings.encode_embeddings(embeddings, np.asarray(cells)[rows], known)
    else:
        strings = _images.paths(_texts(cells), folder) if image else _texts(cells)
        shuffled = [strings[row] for row in rows]
        if recipe == "paper":
            encoding = _encodings.encode_for_the_paper(inputs[0], shuffled, known, verbose)
        else:
            encoding = _encodings.encode_by_backbone(inputs[0], shuffled, known, backbone, verbose)

    given: dict[str, Any] = {"budgets": budgets, "features": features, "steps": steps, "max_leak": max_leak}
    plan = replace(encoding.plan, recipe=recipe, seed=seed, **{name: x for name, x in given.items() if x})
    chosen, result, refusal = Trial(
        Sample(encoding, sampled, classes, task_classes, known), plan, verbose
    ).run()
    result |= {"task": task, "recipe": {"name": recipe, **chosen.settings}}
    if refusal:
        raise NotPublished(refusal, {**result, "export": None})
    examples = dict(chosen.records)
    if recipe != "paper":
        examples[SEED_INPUT] = new_seeds(len(examples[inputs[0]]))
    path = serving.export(chosen.release, out, examples, card=result)
    return Published(chosen.release, path, {**result, "export": str(path)})


def _table_and_cells(
    data: Mapping[str, Any] | Table, labels: list[str], source: str | None
) -> tuple[Table, Any]:
    """The columns that are read as a table's, and apart from them the values of `source`."""
    if source is None:
        return data if isinstance(data, Table) else as_table(dict(data)), None
    if not isinstance(data, Table):
        require_names([*labels, source], list(data), "The data")
        table = as_table({name: data[name] for name in labels})
        if len(data[source]) != table.rows:
            raise InputError("The columns must all have the same number of rows.")
        return table, data[source]
    if source in data.lists:
        return data, np.array(data.lists[source].to_pylist(), np.float32)
    data.require([source], "The input")
    return data, raw_columns(data, [source], np.arange(data.rows))[source]


def _training_rows(labels: Sequence[np.ndarray]) -> np.ndarray:
    known, validation, test = split_rows(np.arange(len(labels[0])))
    for classes in labels:
        common = np.flatnonzero(np.bincount(classes[test]) >= _LEAST_CLASS_ROWS)
        if min(len(np.intersect1d(classes[known], held)) for held in (classes[validation], common)) < 2:
            raise InputError("The held-out rows lack a class of `private` or `task`. Use more rows.")
    return known


def _texts(cells: ArrayLike) -> list[str]:
    """None and NaN are empty texts."""
    texts = [os.fspath(cell) if isinstance(cell, os.PathLike) else cell for cell in np.asarray(cells, object)]
    if not all(isinstance(text, str) or text is None or text != text for text in texts):
        raise InputError("The column of `text` or `image` holds values that are not text. Name another.")
    return [text if isinstance(text, str) else "" for text in texts]
