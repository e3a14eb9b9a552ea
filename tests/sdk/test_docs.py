"""The examples in the manual run, and print what their pages say."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    """Each block, with the `text` block that follows it at once, if there is one."""
    pattern = rf"^```{language}\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    found = re.findall(pattern, (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize(
    "page",
    ["sdk.md", "training.md", "monitoring.md", "distributed.md", pytest.param("tutorial.md", marks=pytest.mark.slow)],
)
def test_a_python_page(page, tmp_path, monkeypatch, capsys, server):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORWIRE_TOKEN", server.token)
    np.save("activations.npy", np.random.default_rng(0).normal(size=(2, 3, 4, 4)))
    names = {}
    for source, printed in examples(page, "python"):
        exec(source.replace("http://gpu-node:8470", server.url), names)
        output = capsys.readouterr().out
        assert output == printed or not printed


@pytest.mark.slow
def test_the_command_page(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for script, printed in examples("cli.md", "bash"):
        done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert (done.returncode, done.stdout, done.stderr) == (0, printed, "")
