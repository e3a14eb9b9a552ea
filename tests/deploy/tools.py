"""Runs the programs that tests/get-deploy-tools.sh installs."""

import functools
import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

CHECKOUT = Path(__file__).parents[2]
CHART = CHECKOUT / "deploy/chart"
PATH = os.pathsep.join(map(str, sorted(CHECKOUT.glob(".venv/tools/*/bin"))))

EVERY_OPTION = {
    "replicas": 3,
    "settings": {"max_ops": 1_000_000, "memory_limit": "60GiB"},
    "gpu": {"groups": [109]},
    "groups": {"enabled": True},
    "auth": {"existingSecret": "users", "tokenFileKey": "tokens"},
    "persistence": {"storageClass": "fast"},
    "models": {"volume": {"persistentVolumeClaim": {"claimName": "models"}}},
    "tolerations": [{"key": "reserved", "operator": "Exists"}],
    "networkPolicy": {"clients": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
    "ingress": {
        "enabled": True,
        "className": "nginx",
        "host": "tw.example.com",
        "grpcHost": "grpc.example.com",
        "tlsSecret": "certificate",
    },
    "monitoring": {"enabled": True, "labels": {"release": "prometheus"}},
    "autoscaling": {"enabled": True},
}


def tool(name):
    if not (found := shutil.which(name, path=PATH)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {name}: tests/get-deploy-tools.sh installs it")
    return found


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def render(release="tw", **values):
    """The chart's objects, by kind and name."""
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(manifest(release, **values))}


def manifest(release="tw", **values):
    return _manifest(release, json.dumps(values))


@functools.cache
def _manifest(release, values):
    return run(tool("helm"), "template", release, CHART, "--namespace", "lab", "--values", "-", input=values)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result
