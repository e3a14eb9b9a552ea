"""A seeded slice of `make opinfo`. It has its own process, since importing the database changes PyTorch's settings."""

import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.parametrize("route", ["device", pytest.param("export", marks=pytest.mark.exhaustive)])
def test_no_sample_is_wrong_or_crashes(route):
    options = ["--jobs", "1", "--slice", "24", "--samples", "4", "--ops", r"(?!fft\.|linalg\.|special\.).*"]
    command = [sys.executable, "-m", "tests.sdk.torch.opinfo", "--route", route, *options]
    run = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert sum(map(int, re.findall(r"(\d+) right", run.stdout))) > 50
