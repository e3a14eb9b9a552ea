"""The rendered chart, and its agreement with the images and the server. check_cluster.py installs it."""

import re

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tensorwire_engine import __version__
from tensorwire_service.settings import Settings
from tests.deploy.cluster import NAME, Cluster
from tests.deploy.pins import CONSTRAINTS, direct_requirements
from tests.deploy.tools import CHART, CHECKOUT, EVERY_OPTION, manifest, render

WORKLOADS = ("StatefulSet", "Deployment")


def pod(objects):
    return objects["StatefulSet", NAME]["spec"]["template"]["spec"]


@pytest.mark.parametrize(
    ("vendor", "limits"),
    [("nvidia", {"nvidia.com/gpu": 1}), ("amd", {"amd.com/gpu": 1}), ("intel", {"gpu.intel.com/i915": 1}), ("cpu", {})],
)
def test_a_replica_takes_one_gpu_and_its_vendors_image(vendor, limits):
    spec = pod(render(vendor=vendor))
    (server,) = spec["containers"]
    assert server["resources"].get("limits", {}) == limits
    assert server["image"] == f"tensorwire:{__version__}-{vendor}"
    assert [doctor["resources"] for doctor in spec.get("initContainers", [])] == [server["resources"]] * len(limits)
    assert re.search(rf"^FROM \w+ AS {vendor}$", (CHECKOUT / "docker/Dockerfile").read_text(), re.MULTILINE)


def test_a_replica_is_probed_drained_and_given_its_volumes():
    objects = render(**EVERY_OPTION, shutdown={"leaveSeconds": 1, "drainSeconds": 20, "saveSeconds": 300})
    spec = pod(objects)
    (server,) = spec["containers"]
    paths = [server[f"{probe}Probe"]["httpGet"]["path"] for probe in ("startup", "liveness", "readiness")]
    assert paths == ["/healthz", "/healthz", "/readyz"]
    assert spec["terminationGracePeriodSeconds"] == 321

    claims = objects["StatefulSet", NAME]["spec"]["volumeClaimTemplates"]
    volumes = {volume["name"]: volume for volume in spec["volumes"]} | {it["metadata"]["name"]: it for it in claims}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in server["volumeMounts"]}
    variables = {variable["name"]: variable["value"] for variable in server["env"]}
    (image_volume,) = re.findall(r"^VOLUME (\S+)", (CHECKOUT / "docker/Dockerfile").read_text(), re.MULTILINE)
    assert mounted[image_volume]["kind"] == "PersistentVolumeClaim"
    assert mounted[variables["TENSORWIRE_MODELS"]]["persistentVolumeClaim"] == {"claimName": "models"}
    assert mounted[variables["TENSORWIRE_TOKEN_FILE"].removesuffix("/tokens")]["secret"]["secretName"] == "users"


def test_selectors_find_their_pods():
    """An API server accepts a selector that matches nothing."""
    objects = render(**EVERY_OPTION)
    pods = {key[0]: item["spec"]["template"]["metadata"] for key, item in objects.items() if key[0] in WORKLOADS}

    def selected(labels):
        return [kind for kind, pod in pods.items() if labels.items() <= pod["labels"].items()]

    for component, kind in zip(("server", "proxy"), WORKLOADS, strict=True):
        budget, policy = (objects[of, f"{NAME}-{component}"]["spec"] for of in ("PodDisruptionBudget", "NetworkPolicy"))
        assert selected(budget["selector"]["matchLabels"]) == selected(policy["podSelector"]["matchLabels"]) == [kind]
    proxy, _ = objects["NetworkPolicy", f"{NAME}-server"]["spec"]["ingress"][0]["from"]
    assert selected(proxy["podSelector"]["matchLabels"]) == ["Deployment"]

    services = {name: item for (kind, name), item in objects.items() if kind == "Service"}
    fronts = {name: selected(service["spec"]["selector"]) for name, service in services.items()}
    assert fronts == {NAME: ["Deployment"], f"{NAME}-ready": ["StatefulSet"], f"{NAME}-replicas": ["StatefulSet"]}
    scraped = objects["ServiceMonitor", NAME]["spec"]["selector"]["matchLabels"].items()
    assert [name for name, it in services.items() if scraped <= it["metadata"]["labels"].items()] == [
        f"{NAME}-replicas"
    ]


def test_grpc_is_open_from_the_ingress_to_the_replicas():
    objects = render(**EVERY_OPTION)

    def port_named(name, ports):
        return next(port for port in ports if port["name"] == name)

    ingress = objects["Ingress", f"{NAME}-grpc"]
    assert "GRPC" in ingress["metadata"]["annotations"].values()
    assert "GRPC" not in objects["Ingress", NAME]["metadata"]["annotations"].values()
    backend = ingress["spec"]["rules"][0]["http"]["paths"][0]["backend"]["service"]
    target = port_named(backend["port"]["name"], objects["Service", backend["name"]]["spec"]["ports"])["targetPort"]
    (nginx,) = objects["Deployment", f"{NAME}-proxy"]["spec"]["template"]["spec"]["containers"]
    proxy, server = (objects["NetworkPolicy", f"{NAME}-{component}"]["spec"] for component in ("proxy", "server"))
    assert {"port": port_named(target, nginx["ports"])["containerPort"]} in proxy["ingress"][0]["ports"]
    port = {"port": int(port_named("TENSORWIRE_GRPC_PORT", pod(objects)["containers"][0]["env"])["value"])}
    assert port in proxy["egress"][1]["ports"] and port in server["ingress"][0]["ports"]
    assert "grpc" not in manifest(auth={"token": "t"}).lower()


def test_with_groups_the_replicas_are_peers_and_reach_only_each_other():
    objects = render(groups={"enabled": True}, port=9000)
    variables = {own["name"]: own.get("value") for own in pod(objects)["containers"][0]["env"]}
    (peer,) = Settings(peer=variables["TENSORWIRE_PEER"]).peer
    service = objects["Service", re.fullmatch(r"http://([\w-]+)\.[\w-]+\.svc\.cluster\.local:9000", peer)[1]]["spec"]
    assert service["clusterIP"] == "None" and service["publishNotReadyAddresses"]
    policy = objects["NetworkPolicy", f"{NAME}-server"]["spec"]
    (_, incoming), (dns, outgoing) = policy["ingress"], policy["egress"]
    assert incoming["from"] == outgoing["to"] == [{"podSelector": policy["podSelector"]}]
    assert {own["port"] for own in dns["ports"]} == {53}
    assert "egress" not in render()["NetworkPolicy", f"{NAME}-server"]["spec"]
    assert "TENSORWIRE_PEER" not in manifest()


def test_the_options_are_off_by_default():
    added = {kind for kind, _ in render(**EVERY_OPTION)} - {kind for kind, _ in render()}
    assert added == {"Ingress", "ServiceMonitor", "PrometheusRule", "HorizontalPodAutoscaler"}


def test_more_replicas_change_nothing_else():
    one, forty = render(auth={"token": "t"}), render(auth={"token": "t"}, replicas=40)
    assert [objects["StatefulSet", NAME]["spec"].pop("replicas") for objects in (one, forty)] == [1, 40]
    assert one == forty


def test_autoscaling_only_adds():
    objects = render(**EVERY_OPTION)
    assert objects["HorizontalPodAutoscaler", NAME]["spec"]["behavior"]["scaleDown"] == {"selectPolicy": "Disabled"}
    assert "replicas" not in objects["StatefulSet", NAME]["spec"]


def test_settings_reach_the_server(monkeypatch):
    objects = render(
        settings={"max_ops": 20_000_000, "memory_limit": "60GiB", "cache_capacity": 0}, shutdown={"drainSeconds": 0}
    )
    for variable in pod(objects)["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "from the Secret"))
    settings = Settings(host="0.0.0.0")
    assert (settings.max_ops, settings.memory_limit, settings.cache_capacity) == (20_000_000, 60 * 2**30, 0)
    assert (settings.drain_seconds, settings.token) == (0, "from the Secret")


@pytest.mark.parametrize("source", ["the chart", "Dockerfile", "compose.yaml", "compose.models.yaml", "healthcheck.py"])
def test_every_variable_is_a_setting(source):
    text = manifest(**EVERY_OPTION) if source == "the chart" else (CHECKOUT / "docker" / source).read_text()
    names = {name.lower() for name in re.findall(r"TENSORWIRE_([A-Z_]+)", text)}
    assert names and names - Settings.model_fields.keys() == set()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"vendor": "nvidai"}, "vendor"),
        ({"replicaCount": 2}, "replicaCount"),
        ({"settings": {"token": "in-plain-sight"}}, "set auth.token instead"),
        ({"auth": {"tokenFileKey": "tokens"}}, "needs auth.existingSecret"),
        ({"ingress": {"enabled": True}}, "needs ingress.host"),
        ({"ingress": {"enabled": True, "host": "a", "grpcHost": "b"}}, "grpcHost needs models.volume"),
    ],
)
def test_wrong_values_are_named(values, message):
    with pytest.raises(AssertionError, match=message):
        render(**values)


@pytest.mark.parametrize("release", ["v1.2", "x" * 53])
def test_any_release_gives_names_that_can_begin_a_session_id(release):
    assert all(re.fullmatch(r"[a-z0-9-]{1,63}", name) for _, name in render(release, **EVERY_OPTION))


@pytest.mark.parametrize("values", [{}, {"models": EVERY_OPTION["models"]}], ids=["default", "grpc"])
def test_nginx_takes_the_configuration(tmp_path, values):
    with Cluster(tmp_path, **values) as cluster:
        cluster.start_proxy()
        assert cluster.http.get(f"/v1/sessions/{NAME}-31.00").status_code == 503


def test_versions_agree():
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__
    for file in CHECKOUT.glob("docker/compose*.yaml"):
        assert f"image: tensorwire:{__version__}-" in file.read_text() or file.name == "compose.models.yaml"


def test_the_images_pin_every_dependency():
    pins = [Requirement(line) for line in CONSTRAINTS.read_text().splitlines()[1:]]
    versions = {pin.name: str(pin.specifier).removeprefix("==") for pin in pins}
    for requirement in direct_requirements():
        version = versions.get(canonicalize_name(requirement.name))
        assert version and version in requirement.specifier, f"{requirement}: run `make pins`"
