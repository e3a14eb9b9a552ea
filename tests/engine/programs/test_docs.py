"""The manual's example runs, and answers what it says."""

import json
import re
import subprocess
from pathlib import Path

from tensorwire_engine.primitives import Descriptor
from tensorwire_engine.programs.model import Program
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings

PAGE = (Path(__file__).parents[3] / "docs/programs.md").read_text("utf-8")


def test_the_curl_example():
    script, shown = re.search(r"```sh\n(.*?)```.*?```json\n(.*?)```", PAGE, re.DOTALL).groups()
    with EmbeddedServer(Settings(no_auth=True, token=None)) as server:
        script = script.replace("localhost:8470/v1/compute", f"'{server.url}/v1/compute?engine=cpu'")
        assert json.loads(subprocess.check_output(["bash", "-c", script])) == json.loads(shown)


def test_every_field_has_its_row():
    assert all(f"\n| `{name}` |" in PAGE for name in Program.model_fields.keys() - Descriptor.model_fields.keys())
