import json
import re
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import tensorwire as tw
from tensorwire_service.server import EmbeddedServer
from tensorwire_service.settings import Settings
from tests.deploy.cluster import NAME, answers
from tests.deploy.tools import CHART, CHECKOUT, EVERY_OPTION, eventually, free_port, render, run, running, tool
from tests.service.generation.helpers import save_decoder
from tests.service.helpers import Client, ok
from tests.service.kserve.helpers import asking, lookup

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
ALERTS = yaml.safe_load((CHART / "files/alerts.yml").read_text())
PANEL_QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
ALERT_QUERIES = [rule["expr"] for group in ALERTS["groups"] for rule in group["rules"]]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    lookup((folder := tmp_path_factory.mktemp("models")) / "m.onnx")
    save_decoder(folder / "llama")
    with EmbeddedServer(Settings(models=folder)) as server:
        work(server)
        yield server


def work(server):
    with tw.connect(server.url, token=server.token, engine="cpu") as session:
        x = session.upload(np.ones((4, 4)))
        session.primitive(tw.Matmul(src=x.desc, weights=x.desc))(src=x, weights=x).dst.numpy()
    with Client(server.url, server.token) as client:
        ok(client.post("/v2/models/m/infer", json=asking([[1]])))
        ok(client.post("/v1/completions", json={"model": "llama", "prompt": "a", "max_tokens": 1}))


def samples(server):
    text = httpx.get(f"{server.url}/metrics", trust_env=False).text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def test_every_metric_in_the_dashboard_and_the_alerts_exists(server):
    autoscaling = yaml.safe_load((CHART / "values.yaml").read_text())["autoscaling"]["metric"]
    used = set(re.findall(r"tensorwire_\w+", " ".join([*PANEL_QUERIES, *ALERT_QUERIES, autoscaling])))
    assert used and used - {sample.name for sample in samples(server)} == set()


def test_the_routes_that_queries_leave_out_are_the_probes(server):
    for path in ("healthz", "readyz", "metrics"):
        assert answers(f"{server.url}/{path}")
    left_out = "|".join(re.findall(r'route!~"(.*?)"', " ".join(PANEL_QUERIES + ALERT_QUERIES))).split("|")
    eventually(lambda: set(left_out) <= {sample.labels.get("route") for sample in samples(server)}, seconds=10)


def test_each_alert_fires_for_its_fault_alone():
    cases = Path(__file__).with_name("alerts_test.yml")
    run(tool("promtool"), "test", "rules", cases)
    assert all(rule["alert"] in cases.read_text() for group in ALERTS["groups"] for rule in group["rules"])


def test_the_chart_carries_the_same_files():
    objects = render(**EVERY_OPTION)
    assert objects["PrometheusRule", NAME]["spec"] == ALERTS
    assert json.loads(objects["ConfigMap", f"{NAME}-dashboard"]["data"]["tensorwire.json"]) == DASHBOARD


@pytest.mark.slow
def test_prometheus_has_an_answer_for_every_panel(server, tmp_path):
    config = yaml.safe_load((CHECKOUT / "docker/monitoring/prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "200ms"
    config["scrape_configs"][0]["static_configs"] = [{"targets": [server.url.removeprefix("http://")]}]
    (tmp_path / "prometheus.yml").write_text(json.dumps(config))
    (tmp_path / "alerts.yml").symlink_to(CHART / "files/alerts.yml")
    address = f"127.0.0.1:{free_port()}"
    options = ("--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}")
    with (
        running(tool("prometheus"), *options, cwd=tmp_path, stderr=subprocess.DEVNULL),
        httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as prometheus,
    ):

        def result(query):
            query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
            return prometheus.get("/query", params={"query": query}).raise_for_status().json()["data"]["result"]

        eventually(lambda: answers(f"http://{address}/-/ready"))
        eventually(lambda: result("count_over_time(tensorwire_sessions[1m]) > 1"))
        assert [query for query in PANEL_QUERIES if not result(query)] == []
