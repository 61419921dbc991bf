"""The files in serving/, against their schemas and against each other."""

import subprocess
import sys

import dockerfile
import kubernetes_validate
import pytest
import yaml
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format, wrappers_pb2
from support import TESTS
from tensorflow_serving.config import model_server_config_pb2

from tf_labelguard.serving._request_check import MOST_ROWS
from tf_labelguard.serving._server import SERVED_VERSIONS

FOLDER = TESTS.parent / "serving"


def test_the_dockerfile_serves_the_configured_model_on_the_official_gpu_image():
    steps = {step.cmd: step for step in dockerfile.parse_file(str(FOLDER / "Dockerfile"))}
    (image,) = steps["FROM"].value
    assert image.startswith("tensorflow/serving:") and image.endswith("-gpu")
    assert steps["ENTRYPOINT"].json
    configs = [flag.split("/config/")[1] for flag in steps["ENTRYPOINT"].value if "/config/" in flag]
    assert [(FOLDER / name).exists() for name in configs] == [True, True]
    config = text_format.Parse(
        (FOLDER / "models.config").read_text(), model_server_config_pb2.ModelServerConfig()
    )
    assert config.model_config_list.config[0].base_path == steps["COPY"].value[-1]
    assert config.model_config_list.config[0].model_version_policy.latest.num_versions == SERVED_VERSIONS == 2


def test_the_servers_user_owns_what_is_copied_whatever_its_permissions():
    steps = dockerfile.parse_file(str(FOLDER / "Dockerfile"))
    (user,) = [step.value[0] for step in steps if step.cmd == "USER"]
    assert {step.flags for step in steps if step.cmd == "COPY"} == {(f"--chown={user}",)}


def test_the_compose_file():
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec"]
    assert subprocess.run([*command, FOLDER / "compose.yaml"]).returncode == 0
    ports = yaml.safe_load((FOLDER / "compose.yaml").read_text())["services"]["extractor"]["ports"]
    assert all(port.startswith("127.0.0.1:") for port in ports)


def test_the_kubernetes_manifest():
    version = kubernetes_validate.utils.latest_version()
    deployment, service = yaml.safe_load_all((FOLDER / "kubernetes.yaml").read_text())
    for document in (deployment, service):
        kubernetes_validate.validate(document, version, strict=True)
    assert service["spec"]["selector"] == deployment["spec"]["template"]["metadata"]["labels"]
    assert deployment["spec"]["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**service, "spec": {"prots": []}}, version, strict=True)


@pytest.fixture(scope="module")
def batching_parameters():
    """No package ships this message, so its fields are declared here, as in session_bundle_config.proto."""
    file = descriptor_pb2.FileDescriptorProto(name="batching", dependency=[wrappers_pb2.DESCRIPTOR.name])
    fields = file.message_type.add(name="BatchingParameters").field
    wrapped = ["max_batch_size", "batch_timeout_micros", "max_enqueued_batches", "num_batch_threads"]
    types = dict.fromkeys([*wrapped, "max_execution_batch_size"], "Int64Value")
    for number, (name, kind) in enumerate({**types, "enable_large_batch_splitting": "BoolValue"}.items(), 1):
        fields.add(name=name, number=number, type="TYPE_MESSAGE", type_name=f".google.protobuf.{kind}")
    (pool := descriptor_pool.Default()).Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("BatchingParameters"))


@pytest.mark.parametrize(("name", "most_rows"), [("batching", MOST_ROWS), ("batching-backbone", 1024)])
def test_the_batching_parameters(batching_parameters, name, most_rows):
    parameters = text_format.Parse((FOLDER / f"{name}.config").read_text(), batching_parameters())
    # TF Serving refuses a request over max_batch_size even if it splits, or over its queue's size.
    assert parameters.enable_large_batch_splitting.value
    queue_rows = parameters.max_enqueued_batches.value * parameters.max_execution_batch_size.value
    assert most_rows == parameters.max_batch_size.value < queue_rows
