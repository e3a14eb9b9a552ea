"""The README's examples run, and print what it says."""

import os
import subprocess
import sys

import pytest

from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings
from tests.sdk.test_docs import examples


@pytest.mark.slow
def test_the_python_example():
    ((source, printed),) = examples("../README.md", "python")
    with EmbeddedServer() as server:
        command = [sys.executable, "-c", source.replace("http://gpu-node:8470", server.url)]
        output = subprocess.check_output(command, env=os.environ | {"TENSORWIRE_TOKEN": server.token}, text=True)
    assert output == printed


def test_the_curl_example():
    ((script, printed),) = examples("../README.md", "bash")
    with EmbeddedServer(Settings(no_auth=True, token=None)) as server:
        answer = subprocess.check_output(["bash", "-c", script.replace("localhost:8470", server.url)], text=True)
    assert answer == printed.rstrip()
