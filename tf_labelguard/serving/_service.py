"""TF Serving's three calls, on the newest version in a folder."""

import logging
from pathlib import Path
from typing import Any

from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

from tf_labelguard._base._errors import InputError
from tf_labelguard.serving._loaded import Loaded
from tf_labelguard.serving._status import Code, ServingError, invalid
from tf_labelguard.serving._versions import version_paths

_log = logging.getLogger("tf_labelguard.serving")
_Listing = set[tuple[Path, int, int]]


def _listing(path: Path) -> _Listing:
    """Changes whenever a file is added, written or given other permissions."""
    states = {file: file.stat() for file in path.rglob("*") if file.exists()}
    return {(file, state.st_size, state.st_ctime_ns) for file, state in states.items()}


class Service:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self.name = folder, name
        self._current: tuple[int, Loaded] | None = None
        self._failed: dict[int, _Listing] = {}  # What each version held when it did not load.
        if not folder.is_dir() or (folder / "saved_model.pb").exists():
            raise InputError(f"{folder} is not a folder of numbered versions. Name the one that holds 1/.")
        self.poll()
        if self._current is None:
            raise InputError(f"{folder} holds no version that loads. Export a model there first.")

    @property
    def version(self) -> int:
        return self._current[0] if self._current else 0

    def poll(self) -> None:
        """Switches to the highest version that loads. Requests under way finish on the old one."""
        for version, path in sorted(version_paths(self._folder).items(), reverse=True):
            if self._current and version == self.version:
                return
            listing = _listing(path)
            if self._failed.get(version) == listing:
                continue
            try:
                self._current = version, Loaded(path)
            except Exception as error:
                if version not in self._failed:
                    cause = type(error).__name__
                    _log.warning(
                        "Version %d does not load (%s). It is tried again if it changes.", version, cause
                    )
                self._failed[version] = listing
            else:
                _log.info("Serving version %d.", version)
                return

    def find(self, spec: Any) -> tuple[int, Loaded]:
        current = self._current
        pinned = spec.WhichOneof("version_choice")
        if not spec.name:
            raise invalid("Missing ModelSpec name.")
        if pinned == "version_label":
            raise invalid("Unrecognized servable version label. Name a version by its number.")
        if current is None or spec.name != self.name or (pinned and spec.version.value != current[0]):
            wanted = (
                f"Specific({spec.name[:200]}, {spec.version.value})"
                if pinned
                else f"Latest({spec.name[:200]})"
            )
            raise ServingError(Code.NOT_FOUND, f"Servable not found for request: {wanted}")
        return current

    def predict(self, request: Any) -> Any:
        version, model = self.find(request.model_spec)
        return self._signed(model.answer(request), version)

    def metadata(self, request: Any) -> Any:
        if set(request.metadata_field) != {"signature_def"}:
            raise invalid('metadata_field must be "signature_def".')
        version, model = self.find(request.model_spec)
        response = get_model_metadata_pb2.GetModelMetadataResponse()
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=model.meta_graph.signature_def)
        response.metadata["signature_def"].Pack(signatures)
        return self._signed(response, version)

    def status(self, request: Any) -> Any:
        response = get_model_status_pb2.GetModelStatusResponse()
        response.model_version_status.add(
            version=self.find(request.model_spec)[0], state="AVAILABLE", status={}
        )
        return response

    def _signed(self, response: Any, version: int) -> Any:
        response.model_spec.name, response.model_spec.version.value = self.name, version
        return response
