"""TF Serving's three calls, on the newest version in a folder."""

import logging
from pathlib import Path
from typing import Any

import grpc
from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2

from tf_labelguard._errors import InputError
from tf_labelguard.serving._loaded import Loaded, ServingError
from tf_labelguard.serving._versions import versions

_log = logging.getLogger("tf_labelguard.serving")


class Service:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self.name = folder, name
        self._current: tuple[int, Loaded] | None = None
        self._broken: set[int] = set()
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
        for version in reversed(versions(self._folder)):
            if self._current and version == self.version:
                return
            if version not in self._broken:
                try:
                    self._current = version, Loaded(self._folder / str(version))
                except Exception as error:
                    self._broken.add(version)
                    _log.warning(
                        "Version %d does not load (%s). Publish a newer one.", version, type(error).__name__
                    )
                else:
                    _log.info("Serving version %d.", version)
                    return

    def find(self, spec: Any) -> tuple[int, Loaded]:
        current = self._current
        pinned = spec.WhichOneof("version_choice")
        if current is None or spec.name != self.name or (pinned and spec.version.value != current[0]):
            wanted = f"Specific({spec.name}, {spec.version.value})" if pinned else f"Latest({spec.name})"
            raise ServingError(grpc.StatusCode.NOT_FOUND, f"Servable not found for request: {wanted}")
        return current

    def predict(self, request: Any) -> Any:
        version, model = self.find(request.model_spec)
        return self._signed(model.answer(request), version)

    def metadata(self, request: Any) -> Any:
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
