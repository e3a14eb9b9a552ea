"""The chart's proxy in a real nginx, before real servers. Only the cluster's DNS is a stand-in."""

import os
import random
import socketserver
import struct
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from functools import partial
from ipaddress import ip_address

import httpx

from tensorwire_service.network import authority
from tests.deploy.tools import PATH, eventually, free_port, render, running, tool

NAME = "tw-tensorwire"
TOKEN = "the-token"

# A pod's host name is its own, which would take privileges here.
_SERVE = "import socket, sys, tensorwire._cli as c; name = sys.argv.pop(); socket.gethostname = lambda: name; c.main()"


class Cluster(ExitStack):
    def __init__(self, folder, **values):
        super().__init__()
        self.folder, self.port = folder, free_port()
        self.grpc_address = f"127.0.0.1:{free_port()}"
        self.objects = render(port=self.port, **values)
        self.addresses, self.ready, self.processes = {}, set(), {}
        self.url = f"http://127.0.0.1:{free_port()}"
        self.http = self.enter_context(
            httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, trust_env=False, timeout=60)
        )

    def start_proxy(self):
        config, workspace = self.folder / "config", self.folder / "proxy"
        config.mkdir()
        workspace.mkdir()
        for name, text in self.objects["ConfigMap", f"{NAME}-proxy"]["data"].items():
            text = text.replace("listen 8080;", f"listen {self.url.removeprefix('http://')};")
            text = text.replace("listen 8081;", f"listen {self.grpc_address};")
            text = text.replace("[::]:8080;", f"[::1]:{self.url.rpartition(':')[2]};")
            text = text.replace("[::]:8081;", f"[::1]:{self.grpc_address.rpartition(':')[2]};")
            if os.geteuid() == 0:  # it would change to a group that Debian lacks
                text = text.replace("daemon off;", "daemon off; user root;")
            (config / name).write_text(text)
        dns = self.enter_context(NameServer(self.look_up))
        (config / "resolv.conf").write_text(f"search lab.svc\nnameserver 127.0.0.1:{dns.server_address[1]}\n")
        tool("nginx")
        log = self.enter_context((self.folder / "proxy.log").open("a"))
        command = ("sh", config / "start-proxy.sh", config / "resolv.conf")
        environment = {"PATH": f"{PATH}{os.pathsep}{os.defpath}"}
        self.proxy = self.enter_context(running(*command, cwd=workspace, env=environment, stdout=log))
        eventually(lambda: self.proxy.poll() is not None or answers(f"{self.url}/healthz"))
        assert self.proxy.poll() is None

    def start(self, *numbers, **overrides):
        """Each has the chart's settings, and a new address, as a new pod does."""
        (container,) = self.objects["StatefulSet", NAME]["spec"]["template"]["spec"]["containers"]
        settings = {variable["name"]: variable.get("value", TOKEN) for variable in container["env"]}
        for number in numbers:
            own = {"HOST": self.new_address(number), "STATE_DIR": str(self.folder / f"{number}"), "CPU_THREADS": "1"}
            own |= overrides
            self.addresses[number] = own["HOST"]
            environment = os.environ | settings | {f"TENSORWIRE_{name}": value for name, value in own.items()}
            command = (sys.executable, "-c", _SERVE, "serve", f"{NAME}-{number}")
            self.processes[number] = self.enter_context(running(*command, env=environment, stdout=subprocess.DEVNULL))
        for number in numbers:
            eventually(partial(answers, f"http://{authority(self.addresses[number], self.port)}/readyz"))
            self.ready.add(number)

    def new_address(self, number):
        self.addresses[number] = "127." + ".".join(str(random.SystemRandom().randrange(1, 255)) for _ in range(3))
        return self.addresses[number]

    def look_up(self, name):
        """Answers as Kubernetes does for the chart's headless Services."""
        *host, service = name.removesuffix(".lab.svc.cluster.local").split(".")
        spec = self.objects.get(("Service", service), {}).get("spec", {})
        if spec.get("clusterIP") != "None" or (
            host and service != self.objects["StatefulSet", NAME]["spec"]["serviceName"]
        ):
            return []
        return [
            address
            for number, address in list(self.addresses.items())
            if (number in self.ready or spec.get("publishNotReadyAddresses")) and host in ([], [f"{NAME}-{number}"])
        ]


class NameServer(socketserver.UDPServer):
    def __init__(self, look_up):
        super().__init__(("127.0.0.1", 0), None)
        self.look_up = look_up
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, client):
        query, connection = request
        labels, end = [], 12
        while length := query[end]:
            labels.append(query[end + 1 : end + 1 + length].decode())
            end += 1 + length
        addresses = self.look_up(".".join(labels))
        kind = int.from_bytes(query[end + 1 : end + 3])  # 1 asks for IPv4 addresses, and 28 for IPv6 ones
        packed = [ip_address(own).packed for own in addresses if (":" in own) == (kind == 28)]
        found, no_such_name = 0x8580, 0x8583
        header = query[:2] + struct.pack("!5H", found if addresses else no_such_name, 1, len(packed), 0, 0)
        records = [struct.pack("!3HIH", 0xC00C, kind, 1, 5, len(own)) + own for own in packed]
        connection.sendto(b"".join([header, query[12 : end + 5], *records]), client)


def answers(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False, verify=False).status_code == 200
    return False
