"""TF Serving's three calls, on the newest versions in a folder."""

import logging
from pathlib import Path
from typing import TypeVar

from tensorflow_serving.apis import get_model_metadata_pb2, get_model_status_pb2, model_pb2, predict_pb2

from tf_labelguard._base._errors import InputError
from tf_labelguard._base._publish import versions
from tf_labelguard.serving._loaded import Loaded
from tf_labelguard.serving._protocol import Code, ServingError, invalid

_log = logging.getLogger("tf_labelguard.serving")
SERVED_VERSIONS = 2  # As in serving/models.config, so that yesterday's answers while today's rolls out.
_Response = TypeVar("_Response", predict_pb2.PredictResponse, get_model_metadata_pb2.GetModelMetadataResponse)
_Listing = set[tuple[Path, int, int]]


def _listing(path: Path) -> _Listing:
    """Changes whenever a file is added, written or given other permissions."""
    states = {file: file.stat() for file in path.rglob("*") if file.exists()}
    return {(file, state.st_size, state.st_ctime_ns) for file, state in states.items()}


class Service:
    def __init__(self, folder: Path, name: str) -> None:
        self._folder, self.name = folder, name
        self._served: dict[int, Loaded] = {}  # Newest first. It is replaced, and never changed.
        self._failed: dict[int, _Listing] = {}  # What each version held when it did not load.
        if not folder.is_dir() or (folder / "saved_model.pb").exists():
            raise InputError(f"{folder} is not a folder of numbered versions. Name the one that holds 1/.")
        self.poll()
        if not self._served:
            raise InputError(f"{folder} holds no version that loads. Export a model there first.")

    @property
    def version(self) -> int:
        return max(self._served)

    def poll(self) -> None:
        """Switches to the highest versions that load. Requests under way finish on the old ones."""
        served: dict[int, Loaded] = {}
        for version, path in reversed(versions(self._folder).items()):
            if len(served) < SERVED_VERSIONS and (
                model := self._served.get(version) or self._load(version, path)
            ):
                served[version] = model
        self._served = served or self._served

    def _load(self, version: int, path: Path) -> Loaded | None:
        listing = _listing(path)
        if self._failed.get(version) == listing:
            return None
        try:
            model = Loaded(path)
        except Exception as error:
            if version not in self._failed:
                cause = type(error).__name__
                _log.warning(
                    "Version %d does not load (%s). It is tried again if it changes.", version, cause
                )
            self._failed[version] = listing
            return None
        _log.info("Serving version %d.", version)
        return model

    def find(self, spec: model_pb2.ModelSpec) -> tuple[int, Loaded]:
        served, pinned = self._served, spec.WhichOneof("version_choice")
        if not spec.name:
            raise invalid("Missing ModelSpec name.")
        if pinned == "version_label":
            raise invalid("Unrecognized servable version label. Name a version by its number.")
        version = spec.version.value if pinned else max(served)
        if spec.name != self.name or version not in served:
            wanted = f"Specific({spec.name[:200]}, {version})" if pinned else f"Latest({spec.name[:200]})"
            raise ServingError(Code.NOT_FOUND, f"Servable not found for request: {wanted}")
        return version, served[version]

    def predict(self, request: predict_pb2.PredictRequest) -> predict_pb2.PredictResponse:
        version, model = self.find(request.model_spec)
        return self._signed(model.answer(request), version)

    def metadata(
        self, request: get_model_metadata_pb2.GetModelMetadataRequest
    ) -> get_model_metadata_pb2.GetModelMetadataResponse:
        if set(request.metadata_field) != {"signature_def"}:
            raise invalid('metadata_field must be "signature_def".')
        version, model = self.find(request.model_spec)
        response = get_model_metadata_pb2.GetModelMetadataResponse()
        signatures = get_model_metadata_pb2.SignatureDefMap(signature_def=model.meta_graph.signature_def)
        response.metadata["signature_def"].Pack(signatures)
        return self._signed(response, version)

    def status(
        self, request: get_model_status_pb2.GetModelStatusRequest
    ) -> get_model_status_pb2.GetModelStatusResponse:
        asked, _ = self.find(request.model_spec)
        response = get_model_status_pb2.GetModelStatusResponse()
        for version in [asked] if request.model_spec.HasField("version") else self._served:
            response.model_version_status.add(version=version, state="AVAILABLE", status={})
        return response

    def _signed(self, response: _Response, version: int) -> _Response:
        response.model_spec.name, response.model_spec.version.value = self.name, version
        return response
