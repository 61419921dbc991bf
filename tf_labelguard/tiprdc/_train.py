"""From records to a judged and published extractor."""

import functools
import os
import re
import sys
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
from tf_labelguard.tabular import Column, InputSpec, Table, class_labels, raw_columns, read_table, split_rows
from tf_labelguard.tabular._table import require_names
from tf_labelguard.tiprdc import _candidates, _encodings
from tf_labelguard.tiprdc._codes import as_column
from tf_labelguard.tiprdc._trial import Trial

_MOST_ROWS, _TRANSPORT_STEPS = 200_000, 3000
_LEAST_CLASS_ROWS = 4  # Among the test rows, since the judge folds them in four.
_IMAGE_NAME = re.compile(r".*\.(jpe?g|png|gif|bmp|webp|tiff?|p[bgp]m)", re.IGNORECASE)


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
    image_folder: str | os.PathLike[str] | None = None,
    recipe: str = "bottleneck",
    budgets: Sequence[float] | None = None,
    max_leak: float | None = None,
    features: int | None = None,
    steps: int | None = None,
    private_positive: str | None = None,
    positive: str | None = None,
    seed: int = 0,
    verbose: bool = True,
) -> Published:
    """Trains an extractor that hides `private`, judges it, and exports it, or raises `NotPublished`.

    It reads the one column that `text`, `image` or `embeddings` names, or else all the other columns.

    Args:
        data: A file, or columns by name.
        out: The folder that gets a new numbered version.
        private: The columns to hide, of up to 50 classes each.
        task: A column that the features should predict. It is never trained on.
        text, image: A column of text, or of the paths of images. The export takes text or a file's bytes.
        embeddings: An entry of `data` with a vector for each record, which the export then takes.
        backbone: A BERT or DINOv2 model by its name on the Hugging Face hub or its folder; or any Keras model
            or `.keras` file that maps strings, or pixels from 0 to 255, to features.
        image_folder: Where relative paths start. By default, the folder of the file `data`.
        recipe: "bottleneck", "transport" or "paper".
        budgets: The values of lambda to try, from 0 (keep everything) to 1 (only hide).
        max_leak: Exports the least lambda whose attacker's AUC is within this. Without it, the limit is 0.75,
            and the lambda is the one nearest to 0.6 for a table, and to 0.45 otherwise.
        features, steps: The size of the output, and the length of each training.
        private_positive, positive: Makes `private` or `task` binary, as in ">=45" or "Dresses".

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
    source = next((name for name in (text, image, embeddings) if name is not None), None)
    _check_settings(recipe, source, embeddings, backbone, budgets, features, max_leak)
    require_local(out)
    if task in names or source in (task, *names) or not names:
        raise InputError(
            "A column is both `private` and `task`, or also the input. Choose different columns."
        )
    if isinstance(data, str | os.PathLike):
        image_folder = image_folder or folder_of(data)
        data = read_table(data, inputs={name: InputSpec("string") for name in (text, image) if name})
    table, cells = _table_and_cells(data, [*names, task], source, bool(text or image))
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
    if cells is None:
        sample = Table(len(rows), {name: table.columns[name].take(rows) for name in (*inputs, *names)})
        for name in inputs:
            _require_no_free_text(name, sample.columns[name])
        encoding = _encodings.encode_table(sample, inputs, known)
    elif embeddings:
        sample, encoding = None, _encodings.encode_embeddings(embeddings, cells[rows], known)
    else:
        strings = _paths(cells, Path(image_folder or ".")) if image else _texts(cells)
        sample, encoding = (
            None,
            _encodings.encode_strings(
                inputs[0],
                [strings[row] for row in rows],
                known,
                backbone=_opened(backbone),
                paper=recipe == "paper",
                verbose=verbose,
            ),
        )

    usual = encoding.training
    training = replace(usual, features=features or usual.features, steps=steps or usual.steps)
    learn = functools.partial(
        _candidates.adversarial, encoding, classes, known, training=training, paper=recipe == "paper"
    )
    if sample is not None and recipe == "transport":
        budgets, learn = (
            [1.0],
            functools.partial(
                _candidates.transported, sample, classes, known, steps=steps or _TRANSPORT_STEPS
            ),
        )
    say = functools.partial(print, file=sys.stderr) if verbose else lambda _: None
    chosen, result = Trial(encoding, sample, classes, task_classes, seed, say).run(
        learn, sorted(set(budgets or usual.budgets)), max_leak
    )
    result |= {"task": task, "recipe": {"name": recipe, **chosen.settings}}
    if result["refused"]:
        raise NotPublished(_refusal(result), {**result, "export": None})
    path = serving.export(chosen.release, out, chosen.examples, card=result)
    return Published(chosen.release, path, {**result, "export": str(path)})


def folder_of(file: str | os.PathLike[str]) -> Path:
    """Where a table's relative paths start. `file` may be a folder of parts, or a glob of them."""
    return next(path for path in (Path(file).absolute(), *Path(file).absolute().parents) if path.is_dir())


def _check_settings(
    recipe: str,
    source: str | None,
    embeddings: str | None,
    backbone: object,
    budgets: Sequence[float] | None,
    features: int | None,
    max_leak: float | None,
) -> None:
    if _checks.choice("recipe", recipe, ("bottleneck", "transport", "paper")) == "transport":
        if source:
            raise InputError("`recipe=transport` is for tables. Leave it out for text, images or embeddings.")
        if budgets or features:
            raise InputError("`recipe=transport` has no lambda and no number of `features`. Leave them out.")
    if backbone is not None and (source in (None, embeddings) or recipe == "paper"):
        raise InputError("`backbone` needs `text` or `image`, and `recipe=paper` has networks of its own.")
    if (
        not all(0 <= budget <= 1 for budget in budgets or ())
        or not 0.5 <= (1 if max_leak is None else max_leak) <= 1
    ):
        raise InputError("Each lambda must be from 0 to 1, and `max_leak` from 0.5 to 1.")


def _table_and_cells(
    data: Mapping[str, ArrayLike] | Table, labels: Sequence[str], source: str | None, are_strings: bool
) -> tuple[Table, np.ndarray | None]:
    """A table with the columns that are read as such, and apart from it the values of `source`."""
    if isinstance(data, Table):
        if source is None:
            return data, None
        if source in data.lists:
            return data, np.array(data.lists[source].to_pylist(), np.float32)
        data.require([source], "The input")
        return data, raw_columns(data, [source], np.arange(data.rows))[source]
    require_names([*labels, *filter(None, [source])], list(data), "The data")
    columns = {name: as_column(name, data[name]) for name in (labels if source else data)}
    cells = None if source is None else np.asarray(data[source], object if are_strings else None)
    if len(lengths := {len(x) for x in (*(c.values for c in columns.values()), cells) if x is not None}) > 1:
        raise InputError("The columns must all have the same number of rows.")
    return Table(lengths.pop(), columns), cells


def _training_rows(labels: Sequence[np.ndarray]) -> np.ndarray:
    known, validation, test = split_rows(np.arange(len(labels[0])))
    for classes in labels:
        common = np.flatnonzero(np.bincount(classes[test]) >= _LEAST_CLASS_ROWS)
        if min(len(np.intersect1d(classes[known], held)) for held in (classes[validation], common)) < 2:
            raise InputError("The held-out rows lack a class of `private` or `task`. Use more rows.")
    return known


def _require_no_free_text(name: str, column: Column) -> None:
    """As categories, such values would nearly all count as unseen, and hide what the raw column tells."""
    used = np.unique(column.values[~column.missing])
    if column.kind != "categorical" or len(used) <= max(100, np.sum(~column.missing) // 2):
        return
    values = [column.levels[code] for code in used[:1000]]
    if all(map(_IMAGE_NAME.fullmatch, values)):
        raise InputError(f"The column {name!r} holds the paths of images. Name it in `image`, or drop it.")
    if np.mean([len(value.split()) >= 3 or len(value.encode()) > 64 for value in values]) > 0.5:
        raise InputError(
            f"The column {name!r} holds free text, which would be taken for categories. Name it in "
            "`text`, or drop it."
        )


def _texts(cells: np.ndarray) -> list[str]:
    """None and NaN are empty texts."""
    if not all(isinstance(cell, str) or cell is None or cell != cell for cell in cells):
        raise InputError("The column of `text` or `image` holds values that are not text. Name another.")
    return [cell if isinstance(cell, str) else "" for cell in cells]


def _paths(cells: np.ndarray, folder: Path) -> list[Path]:
    names = _texts(
        np.array([os.fspath(cell) if isinstance(cell, os.PathLike) else cell for cell in cells], object)
    )
    if "" in names:
        raise InputError(f"Row {names.index('') + 1:,} names no image. Fill it in, or remove that row.")
    return [folder / name for name in names]


def _opened(backbone: str | os.PathLike[str] | keras.Model | None) -> str | keras.Model | None:
    if not isinstance(backbone, str | os.PathLike):
        _checks.not_keras_2(backbone=backbone)
        return backbone
    if not os.fspath(backbone).endswith(".keras"):
        return os.fspath(backbone)
    try:
        return keras.saving.load_model(backbone, compile=False)
    except (OSError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot open the backbone {backbone}. Name a model of Keras's own layers."
        ) from error


def _refusal(result: Mapping[str, Any]) -> str:
    if result["refused"] == "collapsed":
        return (
            "The features have collapsed and say nothing of a record, so nothing was exported. Try a lower "
            "lambda or more `steps`."
        )
    if result["refused"] == "task":
        return (
            f"The features have lost the task, at AUC {result['task_auc']:.3f} against "
            f"{result['raw']['task_auc']:.3f} with no extractor, so nothing was exported. Try a lower "
            "lambda, or more `features` or `steps`. A task that follows the private attribute cannot be kept."
        )
    cures = ["a higher lambda", "fewer `features`"]
    if result["rival"] is not None:
        cures = ["`recipe=transport`", *cures] if result["recipe"]["name"] != "transport" else ["more rows"]
        cures.append("without the closest proxies")
    return (
        f"An attacker reads {result['attacker_auc']:.3f}, over the limit of {result['max_leak']:g}, so "
        f"nothing was exported. Try {', or '.join(cures)}. To accept that leak, raise `max_leak`."
    )
