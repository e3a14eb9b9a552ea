"""What a new user tries first: the documentation page, a probe, and the version."""

import re
from urllib.parse import urljoin

import pytest
from typer.testing import CliRunner

from tensorwire._cli import app
from tensorwire_engine import __version__


def test_the_docs_page_loads_everything_from_the_server(client):
    page = client.get("/docs")
    links = re.findall(r'(?:src|href)="([^"]*)"', page.text)
    assert len(links) == 3 and "://" not in page.text
    for link in links:
        asset = client.get(urljoin(str(page.url), link))
        assert asset.status_code == 200 and len(asset.content) > 500
    assert client.get("/docs/__init__.py").status_code == 404


def test_the_document_lists_the_kserve_routes(client):
    paths = client.get("/openapi.json").json()["paths"]
    for path, names in [("{name}", ["name"]), ("{name}/versions/{version}", ["name", "version"])]:
        parameters = paths[f"/v2/models/{path}/infer"]["post"]["parameters"]
        assert [own["name"] for own in parameters if own["in"] != "header"] == names


@pytest.mark.parametrize("path", ["/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"])
def test_head_on_the_health_routes(client, path):
    head, get = client.head(path), client.get(path)
    assert (head.status_code, head.content, get.status_code) == (200, b"", 200)
    assert head.headers["Content-Length"] == str(len(get.content))


def test_version():
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"tensorwire {__version__}\n")
