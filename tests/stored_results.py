"""Compares a JSON result with a sample that release 0.1.0 wrote."""

import json

from support import TESTS


def _entries(value, path=""):
    """Each place in a document, with the kind of value that it holds."""
    if isinstance(value, dict):
        return {(path, "object")}.union(*(_entries(item, f"{path}/{key}") for key, item in value.items()))
    if isinstance(value, list):
        return {(path, "list")}.union(*(_entries(item, f"{path}[]") for item in value))
    return {(path, {str: "text", bool: "boolean", type(None): None}.get(type(value), "number"))}


def lost_keys(document, sample):
    """The sample's keys that `document` lacks, or that hold another kind of value. Any may be null."""
    found = _entries(json.loads(json.dumps(document)))
    paths = {path for path, _ in found}
    released = _entries(json.loads((TESTS / "stored" / f"{sample}_format_1.json").read_text()))
    return sorted(
        path
        for path, kind in released
        if path not in paths or (kind is not None and not {(path, kind), (path, None)} & found)
    )
