"""The product as a user gets it: from a wheel, away from the checkout."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

CHECKOUT = Path(__file__).parents[1]
UV = Path(sys.executable).with_name("uv")  # the Makefile installs it
TOKENIZES = """
from pathlib import Path
from tensorwire_service.generation.tokenizer import Tokenizer
tokenizer = Tokenizer(Path())
print(tokenizer.encode(["hello"]), tokenizer.decode([1]))
"""
"""A user gets the newest `tokenizers` that the extra allows, but here Transformers holds it back."""


def test_every_install_line_installs_from_the_clone_with_extras_that_exist():
    """The package is on no index, so a line that names it would fail, or install a stranger's."""
    extras = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    patterns = "*.md", "docs/**/*.md", "examples/*", "clients/**/*.py", "engine/**/*.py", "service/**/*.py"
    texts = [path.read_text() for pattern in patterns for path in CHECKOUT.glob(pattern) if path.is_file()]
    lines = [line for text in texts for line in re.findall(r"pip install (\S+)", text)]
    assert lines and [line for line in lines if "tensorwire" in line] == []
    assert {extra for line in lines for extra in re.findall(r"[\[,](\w+)", line)} <= set(extras)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("installer", ["uv", pytest.param("pip", marks=pytest.mark.exhaustive)])
def test_the_demo_and_the_tokenizer_run_from_a_wheel_in_a_fresh_environment(tmp_path, installer):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    scripts = tmp_path / "venv" / "bin"
    if installer == "uv" and UV.exists():
        run(sys.executable, "-m", "venv", "--without-pip", "venv")
        run(UV, "build", "--system-certs", "--python", scripts / "python", "--wheel", "--out-dir", ".", CHECKOUT)
        install = UV, "pip", "install", "--system-certs", "--python", scripts / "python"
    else:
        run(sys.executable, "-m", "venv", "venv")
        run(scripts / "pip", "wheel", "--no-deps", CHECKOUT)
        install = scripts / "pip", "install", "--no-compile"
    (wheel,) = tmp_path.glob("tensorwire-*.whl")
    run(*install, wheel)

    correct, total = re.search(r"\((\d+) of (\d+)\)", run(scripts / "tensorwire", "demo", "--engine", "cpu")).groups()
    assert int(correct) / int(total) >= 0.96
    kernels = {path.name for path in CHECKOUT.glob("engine/**/*.cl")}
    assert kernels and {path.name for path in tmp_path.glob("venv/**/tensorwire_engine/**/*.cl")} == kernels

    run(*install, f"{wheel}[generation]")
    Tokenizer(WordLevel({"?": 0, "hello": 1}, unk_token="?")).save(str(tmp_path / "tokenizer.json"))
    assert run(scripts / "python", "-c", TOKENIZES) == "[[1]] hello\n"
