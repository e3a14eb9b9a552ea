"""Part of `make check-cluster`: Compose reads each file. It starts nothing, which would take a Docker engine."""

import json
from pathlib import Path

import pytest

from tests.deploy.tools import CHECKOUT, run, tool


def services(*files, **environment):
    options = (f"--file={CHECKOUT}/docker/{file}" for file in ("compose.yaml", *files))
    command = (tool("docker-compose"), *options, "--profile", "monitoring", "config", "--format", "json")
    return json.loads(run(*command, env=environment))["services"]


@pytest.mark.parametrize("vendor", ["nvidia", "amd", "intel", "cpu"])
def test_each_vendor_gets_its_image_and_devices(vendor):
    files = [] if vendor == "nvidia" else [f"compose.{vendor}.yaml"]
    server = services(*files, TENSORWIRE_TOKEN="t", RENDER_GROUP="109")["tensorwire"]
    assert server["build"]["target"] == vendor and server["image"].endswith(vendor)
    assert Path(server["build"]["context"], server["build"]["dockerfile"]).is_file()
    assert ("deploy" in server) == (vendor == "nvidia")
    assert ("devices" in server) == (vendor in ("amd", "intel"))


def test_models_come_with_grpc(tmp_path):
    server = services("compose.models.yaml", TENSORWIRE_TOKEN="t", MODELS=str(tmp_path))["tensorwire"]
    mounts = {volume["target"]: volume["source"] for volume in server["volumes"]}
    assert mounts[server["environment"]["TENSORWIRE_MODELS"]] == str(tmp_path)
    assert [port["target"] for port in server["ports"]] == [8470, int(server["environment"]["TENSORWIRE_GRPC_PORT"])]


def test_monitoring_is_a_profile():
    profiles = {name: service.get("profiles") for name, service in services(TENSORWIRE_TOKEN="t").items()}
    assert profiles == {"tensorwire": None, "prometheus": ["monitoring"], "grafana": ["monitoring"]}


def test_every_mounted_file_exists():
    volumes = [volume for service in services(TENSORWIRE_TOKEN="t").values() for volume in service["volumes"]]
    files = [Path(volume["source"]) for volume in volumes if volume["type"] == "bind"]
    assert files and all(file.is_file() for file in files)


def test_there_is_no_default_token():
    with pytest.raises(AssertionError, match="TENSORWIRE_TOKEN"):
        services()
