import socket
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

import tensorwire as tw
from tests.deploy.cluster import NAME, TOKEN, Cluster
from tests.deploy.tools import eventually, free_port
from tests.service.kserve.helpers import scaling

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="pods need all of 127.0.0.0/8")]

RELU = {
    "inputs": [{"name": "x", "data": [-1.0, 2.0]}],
    "ops": [{"primitive": {"kind": "eltwise", "algorithm": "relu"}, "args": {"src": "x", "dst": "y"}}],
    "fetch": ["y"],
}


@pytest.fixture
def cluster(tmp_path):
    """Replica 0 is reached through a pool of connections and the others are not, so that both ways are tried."""
    with Cluster(tmp_path, proxy={"pooledReplicas": 1}) as cluster:
        cluster.start_proxy()
        yield cluster


def number_of(session_id):
    return int(session_id.partition(".")[0].removeprefix(f"{NAME}-"))


def wait_for_rotation(cluster, numbers):
    def homes():
        answers = [cluster.http.post("/v1/sessions", json={"engine": "cpu"}) for _ in range(4)]
        ids = [answer.json().get("id") for answer in answers]
        for id in filter(None, ids):
            eventually(lambda id=id: cluster.http.delete(f"/v1/sessions/{id}").status_code == 204)
        return {id and number_of(id) for id in ids}

    eventually(lambda: homes() == numbers)


class Regression:
    """Least squares by gradient descent, beside the same steps in float64."""

    def __init__(self, session, seed):
        random = np.random.default_rng(seed)
        self.session, self.x, self.y = session, random.normal(size=(32, 8)), random.normal(size=(32, 1))
        self.expected = np.zeros((8, 1))
        self.weights = session.upload(self.expected)

    def train(self, steps):
        session, w = self.session, self.weights

        def matmul(a, b):
            return session.primitive(tw.Matmul(src=a.desc, weights=b.desc))(src=a, weights=b).dst

        for _ in range(steps):
            x, transposed, y = map(session.upload, (self.x, self.x.T, self.y))
            subtract = session.primitive(tw.Binary(algorithm="sub", src=y.desc, src_1=y.desc))
            gradient = matmul(transposed, subtract(src=matmul(x, w), src_1=y).dst)
            session.primitive(tw.SGD(weights=w.desc))(weights=w, diff_weights=gradient, learning_rate=1e-3)
            self.expected -= 1e-3 * self.x.T @ (self.x @ self.expected - self.y)
            np.testing.assert_allclose(w.numpy(), self.expected, atol=1e-5)

    def train_until(self, event):
        while not event.wait(0.02):
            self.train(1)


def test_sessions_train_while_replicas_come_and_go(cluster):
    with ExitStack() as stack:
        pool, done = stack.enter_context(ThreadPoolExecutor(8)), threading.Event()

        def regression(seed, **options):
            return Regression(stack.enter_context(tw.connect(cluster.url, token=TOKEN, engine="cpu", **options)), seed)

        # With no retries, one failed request would fail the test.
        cluster.start(0)
        wait_for_rotation(cluster, {0})
        first = regression(0, retry_seconds=0)
        training = [pool.submit(first.train_until, done)]
        try:
            cluster.start(1)
            wait_for_rotation(cluster, {0, 1})
            added = [regression(seed) for seed in range(1, 5)]
            assert Counter(number_of(each.session.id) for each in added) == {0: 2, 1: 2}
            list(pool.map(lambda each: each.train(5), added))
            spared, stopped = ([each for each in added if number_of(each.session.id) == n] for n in (0, 1))
            training += [pool.submit(each.train_until, done) for each in spared]

            cluster.ready.remove(1)
            wait_for_rotation(cluster, {0})
            stopped[0].train(1)  # not ready, but still serving its sessions

            cluster.processes[1].terminate()
            cluster.processes[1].wait()
            path = f"/v1/sessions/{stopped[0].session.id}"
            assert_unavailable(cluster.http.get(path))
            del cluster.addresses[1]
            assert_unavailable(cluster.http.get(path))
            regression(5, retry_seconds=0).train(1)

            resumed = [pool.submit(each.train, 3) for each in stopped]
            cluster.start(1)
            for future in resumed:
                future.result()
        finally:
            done.set()
        for future in training:
            future.result()
        for each in (first, *spared):
            each.train(1)


def assert_unavailable(answer):
    assert (answer.status_code, answer.json()["code"], answer.headers["retry-after"]) == (503, "unavailable", "1")


def test_routes_without_a_session(cluster):
    http = cluster.http
    assert_unavailable(http.post("/v1/sessions"))
    cluster.start(0, 1)
    wait_for_rotation(cluster, {0, 1})

    assert http.get("/v1/engines", headers={"Authorization": ""}).status_code == 401
    for id in ("other-0.00", f"{NAME}-x.00", f"{NAME}-0x.00", "nonsense"):
        assert http.get(f"/v1/sessions/{id}").json()["code"] == "session_not_found"

    def computes(number):
        return 'route="compute"' in http.get(f"/replicas/{number}/metrics").text

    eventually(lambda: http.post("/v1/compute?engine=cpu", json=RELU) and computes(0) and computes(1))
    assert http.get("/metrics").status_code == 404

    with tw.connect(f"{cluster.url}/replicas/1", token=TOKEN, engine="cpu") as session:
        Regression(session, 0).train(1)
        listings = [http.get(f"/replicas/{number}/v1/sessions").json()["sessions"] for number in (0, 1)]
        assert [[each["id"] for each in listing] for listing in listings] == [[], [session.id]]

        # Replica 2 waits for a node, and replica 3 has an address but no server yet.
        command = [sys.executable, "-m", "tensorwire", "status", "--url", cluster.url, "--token", TOKEN]
        with socket.socket() as unready:
            unready.bind((cluster.new_address(3), cluster.port))
            shown = subprocess.run(command, capture_output=True, text=True)
        assert shown.stdout.index("replica 0") < shown.stdout.index("replica 1") < shown.stdout.index(session.id)
        assert (shown.returncode, shown.stderr) == (1, "error: these replicas do not answer: 2, 3\n")

    # It is dead, and DNS does not know yet.
    cluster.processes[0].kill()
    cluster.processes[0].wait()
    for _ in range(4):
        assert http.post("/v1/compute?engine=cpu", json=RELU).json()["outputs"][0]["data"] == [0, 2]
        assert number_of(http.post("/v1/sessions", json={"engine": "cpu"}).json()["id"]) == 1
    assert_unavailable(http.get(f"/v1/sessions/{NAME}-0.5ec2e7"))
    log = cluster.folder / "proxy.log"
    eventually(lambda: '"replica":"0"' in log.read_text())
    assert "5ec2e7" not in log.read_text()


@pytest.mark.exhaustive
@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="no IPv6")
def test_grpc_and_ipv6_pass_through(tmp_path):
    """Replica 0 has only an IPv6 address, and replica 1 only an IPv4 one."""
    scaling(tmp_path / "models/m.onnx", 2)
    (tmp_path / "models/m.toml").write_text('engine = "numpy"')
    x = np.arange(2**18, dtype=np.float32)[None]  # more than nginx buffers
    inputs, headers = (
        [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x)],
        {"authorization": f"Bearer {TOKEN}"},
    )
    with Cluster(tmp_path, models={"volume": {"emptyDir": {}}, "grpcPort": free_port()}) as cluster:
        cluster.start_proxy()
        client = cluster.enter_context(triton.InferenceServerClient(cluster.grpc_address.replace("127.0.0.1", "[::1]")))
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
            client.is_server_live(headers)
        cluster.start(0, HOST="::1", MODELS=str(tmp_path / "models"))
        cluster.start(1, MODELS=str(tmp_path / "models"))
        wait_for_rotation(cluster, {0, 1})

        def both_have_inferred():
            assert np.array_equal(client.infer("m", inputs, headers=headers).as_numpy("y"), 2 * x)
            metrics = (f"{cluster.url.replace('127.0.0.1', '[::1]')}/replicas/{number}/metrics" for number in (0, 1))
            return all('route="grpc_infer"' in cluster.http.get(url).text for url in metrics)

        eventually(both_have_inferred)
        with pytest.raises(InferenceServerException, match="needs a token"):
            client.infer("m", inputs)


@pytest.fixture
def replica(cluster):
    """A bare socket in the place of replica 0."""
    with socket.create_server((cluster.new_address(0), cluster.port), backlog=0) as listener:
        listener.settimeout(0.1)
        yield listener


def read_until(connection, end):
    connection.settimeout(30)
    received = b""
    while not received.endswith(end):
        received += (piece := connection.recv(2**16))
        assert piece, received
    return received


def call(cluster, stack, request):
    client = stack.enter_context(socket.create_connection((cluster.http.base_url.host, cluster.http.base_url.port)))
    client.sendall(request)
    return client


def test_bodies_stream_both_ways_on_a_connection_that_is_kept(cluster, replica):
    head = f"PUT /v1/sessions/{NAME}-0.00/tensors/x?dims=2 HTTP/1.1\r\nHost: tw\r\nContent-Length: %d\r\n\r\n".encode()
    with ExitStack() as stack:

        def connected():
            client = call(cluster, stack, head % 10 + b"first")
            try:
                return client, stack.enter_context(replica.accept()[0])
            except TimeoutError:  # the proxy has yet to learn the address
                return None

        client, server = eventually(connected)
        assert read_until(server, b"first").startswith(head.partition(b"\r\n")[0])
        client.sendall(b"later")
        read_until(server, b"later")
        server.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nfirst")
        read_until(client, b"first")
        server.sendall(b"later")
        read_until(client, b"later")

        client.sendall(head % 2**36 + b"huge")
        read_until(server, b"huge")


def test_a_replica_whose_node_is_silent_does_not_hang_its_clients(cluster, replica):
    with socket.create_connection(replica.getsockname()):  # fills the backlog, so that later packets are dropped

        def timed_out():
            assert_unavailable(cluster.http.get(f"/v1/sessions/{NAME}-0.00"))
            return '"upstream_status":"504"' in (cluster.folder / "proxy.log").read_text()

        eventually(timed_out)
