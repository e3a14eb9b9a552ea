"""Which servers are reached through a proxy, for `NO_PROXY` as people write it."""

import os
import socket

import pytest

import tensorwire as tw
from tensorwire._transport.address import Address

PROXY = "http://127.0.0.1:1"


@pytest.fixture(autouse=True)
def only_our_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTP_PROXY", PROXY)


@pytest.mark.parametrize(
    ("no_proxy", "excluded", "proxied"),
    [
        ("10.0.0.0/8", "10.1.2.3:8470", "11.1.2.3:8470"),
        ("10.0.0.0/8", "[::ffff:10.1.2.3]", "10.invalid"),
        ("10.1.2.3/16", "10.1.9.9", "10.2.2.3"),
        ("10.0.0.0/255.0.0.0", "10.1.2.3", "11.1.2.3"),
        ("10.0.0.0/8:8470", "10.1.2.3:8470", "10.1.2.3:8471"),
        ("172.16/12", "172.31.0.1", "172.32.0.1"),
        ("192.168.", "192.168.7.7", "192.169.7.7"),
        ("192.168.*", "192.168.7.7", "192.169.7.7"),
        ("10.1.2.3", "10.1.2.3:8470", "10.1.2.30"),
        ("[::1]", "[::1]:8470", "[fd00::1]"),
        ("::1,fd00:0::5", "[fd00::5]:8470", "[fd00::6]"),
        ("[fd00::5]:8470", "[fd00::5]:8470", "[fd00::5]:8471"),
        ("FD00::/8", "[fd12::1]", "[fe00::1]"),
        ("[fd00::]/8", "[fd12::1]", "10.1.2.3"),
        ("lab.invalid", "gpu.lab.invalid", "mylab.invalid"),
        (".lab.invalid", "lab.invalid", "lab.invalid.example"),
        ("*.lab.invalid", "a.b.lab.invalid.", "mylab.invalid"),
        ("gpu-*", "gpu-07:8470", "cpu-07:8470"),
        ("GPU.Invalid.", "gpu.INVALID", "cpu.invalid"),
        ("gpu:8470", "gpu:8470", "gpu:8471"),
        ("gpu:80", "gpu", "gpu:8470"),
        ("http://gpu:8470/", "gpu:8470", "cpu:8470"),
        (' "a, gpu ,," ', "gpu", "cpu"),
        ("a gpu;b\r\n", "gpu", "cpu"),
        ("<local>", "gpu", "gpu.invalid"),
        ("", "localhost:8470", "gpu"),
    ],
)
@pytest.mark.parametrize("variable", ["NO_PROXY", "no_proxy"])
def test_no_proxy(monkeypatch, variable, no_proxy, excluded, proxied):
    monkeypatch.setenv(variable, no_proxy)
    assert Address(f"http://{excluded}", None).proxy is None
    assert Address(f"http://{proxied}", None).proxy == PROXY


def test_both_spellings_of_the_variable_count_and_a_star_may_be_one_entry(monkeypatch):
    monkeypatch.setenv("no_proxy", "other")
    monkeypatch.setenv("NO_PROXY", "localhost,*")
    assert all(Address(f"http://{host}", None).is_direct for host in ("gpu", "10.1.2.3", "[fd00::1]"))


def test_each_scheme_has_its_proxy_and_neither_takes_the_fast_path(monkeypatch):
    monkeypatch.setenv("all_proxy", "127.0.0.1:2")
    addresses = [Address(url, None) for url in ("http://gpu", "https://gpu", "https://localhost")]
    assert [address.proxy for address in addresses] == [PROXY, "http://127.0.0.1:2", None]
    assert not any(address.is_direct for address in addresses)


def test_a_mistyped_network_does_not_send_the_token_to_the_proxy(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "10.0.0.0/88,192.168.0.0/16")
    assert Address("http://192.168.0.1", "secret").proxy is None
    with pytest.raises(tw.InvalidArguments, match=r"NO_PROXY has '10\.0\.0\.0/88'"):
        Address("http://10.1.2.3", "secret")


def test_a_bad_proxy_is_named_without_its_password(monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "ftp://me:hunter2@127.0.0.1:1")
    with pytest.raises(tw.InvalidArguments, match="HTTP_PROXY") as caught:
        tw.connect("http://gpu.invalid")
    assert "hunter2" not in str(caught.value)


def test_an_excluded_server_is_reached_directly(server, monkeypatch, tmp_path):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *rest, **named: resolve("127.0.0.1", *rest, **named))
    url = server.url.replace("127.0.0.1", "10.1.2.3")
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{closed_port.getsockname()[1]}")
        with pytest.raises(tw.Unavailable, match="through the proxy"):
            tw.connect(url, token=server.token)
        monkeypatch.setenv("NO_PROXY", "[::1], 10.0.0.0/8")
        with tw.connect(url, token=server.token, engine="cpu") as session:
            assert session.upload(5, name="x").numpy() == 5
            session.save(tmp_path / "x.safetensors")
