"""`make check-images`: builds each image with buildah, on a Debian made by debootstrap, and runs what it says to run.

A container here is the image's files, mounted read-only, with its own host name and process ids and the host's network.
"""

import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
import tritonclient.grpc
import trustme

import tensorwire as tw
from tests.deploy.cluster import answers
from tests.deploy.tools import CHECKOUT, eventually, free_port, run
from tests.service.helpers import Client, data

RELEASES = {"cpu": "bookworm", "nvidia": "bookworm", "intel": "bookworm", "amd": "trixie", "distributed": "bookworm"}
"""The targets, and `distributed`, which is `cpu` with that extra."""
TOKEN = "the-token"

_ENTER = """
root=$1 volume=$2 user=$3 folder=$4
shift 4
hostname tensorwire
mount --bind -o ro "$root" "$root"
mount --bind "$volume" "$root$folder"
mount -t tmpfs tmpfs "$root/tmp"
mount -t proc proc "$root/proc"
mount --rbind /dev "$root/dev"
mount --bind -o ro /sys "$root/sys"
exec unshare --root "$root" --wd "$folder" --setuid "${user%:*}" --setgid "${user#*:}" "$@"
"""


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    store = tmp_path_factory.mktemp("buildah")

    def buildah(*words):
        options = ("--root", store / "root", "--runroot", store / "run", "--storage-driver", "vfs")
        return run("buildah", *options, *words, env=os.environ | {"BUILDAH_ISOLATION": "chroot"}).strip()

    yield buildah
    shutil.rmtree(store)


def base_image(buildah, release, folder):
    name = f"localhost/{release}"
    if name not in buildah("images"):
        mirrors = run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian")
        run("debootstrap", "--variant=minbase", "--include=ca-certificates", release, folder, mirrors.split()[0])
        for package in folder.glob("var/cache/apt/archives/*.deb"):
            package.unlink()
        container = buildah("from", "scratch")
        buildah("add", "--quiet", container, folder, "/")
        buildah("commit", "--quiet", "--rm", container, name)
        shutil.rmtree(folder)
    return name


class Image:
    def __init__(self, vendor, root, config, volume):
        self.vendor, self.root, self.config, self.volume = vendor, root, config, volume
        self.port = free_port()
        self.environment = [*config["Env"], "TENSORWIRE_HOST=127.0.0.1", f"TENSORWIRE_PORT={self.port}"]
        (self.mount_point,) = config["Volumes"]
        run("cp", "--archive", f"{root}{self.mount_point}", volume)  # as Docker fills a new volume

    def command(self, *words):
        namespaces = ("unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child")
        places = (self.root, self.volume, self.config["User"], self.mount_point)
        return [*namespaces, "sh", "-ec", _ENTER, "sh", *places, "env", "-i", *self.environment, *words]

    def is_healthy(self, *variables):
        check = self.command(*variables, *self.config["Healthcheck"]["Test"][1:])
        return subprocess.run(check, capture_output=True).returncode == 0

    @contextmanager
    def serving(self, *variables, scheme="http"):
        url = f"{scheme}://127.0.0.1:{self.port}"
        words = (f"TENSORWIRE_TOKEN={TOKEN}", *variables, *self.config["Entrypoint"], *self.config["Cmd"])
        with subprocess.Popen(self.command(*words)) as container:
            try:
                eventually(lambda: answers(f"{url}/readyz"))
                server = int(Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text())
                assert re.search(r"^Uid:\s+10001", Path(f"/proc/{server}/status").read_text(), re.MULTILINE)
                yield url
                os.kill(server, signal.SIGTERM)
                assert container.wait(60) == 0
            finally:
                container.kill()


@pytest.fixture(scope="module", params=RELEASES)
def image(request, buildah, tmp_path_factory):
    vendor, folder = request.param, tmp_path_factory.mktemp(request.param)
    base = base_image(buildah, RELEASES[vendor], folder / "base")
    target = ("cpu", "--build-arg", "EXTRAS=generation,onnx,distributed") if vendor == "distributed" else (vendor,)
    buildah(
        *("build", "--pull-never", "--format", "docker", "--build-arg", f"BASE={base}", "--target", *target),
        *("--secret", f"id=ca,src={ssl.get_default_verify_paths().cafile}"),
        *("--tag", vendor, "--file", CHECKOUT / "docker/Dockerfile", CHECKOUT),
    )
    config = json.loads(buildah("inspect", "--type", "image", vendor))["Docker"]["config"]
    container = buildah("from", "--pull-never", vendor)
    yield Image(vendor, buildah("mount", container), config, folder / "volume")
    buildah("rm", container)
    buildah("rmi", vendor)


def test_the_size(image):
    megabytes = int(run("du", "--summarize", "--bytes", image.root).split()[0]) / 1e6
    print(f"{image.vendor}: {megabytes:.0f} MB unpacked")
    assert megabytes < 700 or image.vendor in ("amd", "intel", "distributed")


def test_only_the_volume_and_tmp_can_be_written(image):
    run(*image.command("touch", "/tmp/file", "file"))
    with pytest.raises(AssertionError, match="Read-only file system"):
        run(*image.command("touch", "/var/tmp/file"))


def test_the_demo_trains_on_the_images_server(image):
    assert not image.is_healthy()
    with image.serving() as url:
        assert image.is_healthy()
        printed = run(sys.executable, "-m", "tensorwire", "demo", "--url", url, "--token", TOKEN)
    correct, total = re.search(r"\((\d+) of (\d+)\)", printed).groups()
    assert int(correct) / int(total) >= 0.96


def test_a_session_outlives_its_container(image):
    with image.serving() as url, tw.connect(url, token=TOKEN, keep=True) as session:
        session.upload(np.arange(5.0), name="kept")
    with image.serving() as url, tw.connect(url, token=TOKEN, session=session.id) as session:
        assert session.tensors()["kept"].numpy().tolist() == [0, 1, 2, 3, 4]


def test_sessions_form_a_group_only_with_the_extra(image):
    with image.serving() as url, tw.connect(url, token=TOKEN) as first, tw.connect(url, token=TOKEN) as second:
        if image.vendor != "distributed":
            with pytest.raises(tw.Unimplemented, match="distributed"):
                tw.form_group([first, second])
            return
        tw.form_group([first, second])
        totals = [tw.ops.run(tw.AllReduce(members=2), src=own.upload([1.0, 2.0]))["dst"] for own in (first, second)]
        second.flush()
        assert [own.numpy().tolist() for own in totals] == [[2, 4]] * 2


def test_the_health_check_follows_tls(image):
    trustme.CA().issue_cert("gpu.example.com").private_key_and_cert_chain_pem.write_to_path(image.volume / "tls.pem")
    with image.serving("TENSORWIRE_TLS_CERT=tls.pem", scheme="https"):
        assert image.is_healthy("TENSORWIRE_TLS_CERT=tls.pem")


def test_the_doctor_runs(image):
    assert ": ok\n" in run(*image.command(*image.config["Entrypoint"], "doctor"))


def test_it_serves_a_model_on_ipv6(image):
    text = '<ir_version: 9, opset_import: ["" : 18]> relu (float[2] x) => (float[2] y) { y = Relu(x) }'
    (image.volume / "models").mkdir()
    onnx.save(onnx.parser.parse_model(text), image.volume / "models/relu.onnx")
    request = {"inputs": [{"name": "x", "shape": [2], "datatype": "FP32", "data": [-1, 2]}]}
    port = free_port()
    settings = ("TENSORWIRE_MODELS=models", "TENSORWIRE_HOST=::", f"TENSORWIRE_GRPC_PORT={port}")
    with image.serving(*settings) as url, Client(url.replace("127.0.0.1", "[::1]"), TOKEN) as client:
        assert image.is_healthy(*settings)
        assert data(client.post("/v2/models/relu/infer", json=request)) == [[0, 2]]
        with tritonclient.grpc.InferenceServerClient(f"[::1]:{port}") as grpc:
            assert grpc.is_model_ready("relu", headers={"authorization": f"Bearer {TOKEN}"})


def test_opencl_is_told_of_the_vendors_driver(image):
    libraries = [file.read_text().strip() for file in Path(image.root).glob("etc/OpenCL/vendors/*.icd")]
    if image.vendor in ("amd", "intel"):
        (library,) = libraries
        run(*image.command("python", "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1])", library))
    else:
        assert libraries == (["libnvidia-opencl.so.1"] if image.vendor == "nvidia" else [])
    assert ("NVIDIA_DRIVER_CAPABILITIES=compute,utility" in image.config["Env"]) == (image.vendor == "nvidia")
