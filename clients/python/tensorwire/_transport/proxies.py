"""Decides whether a server is reached through a proxy.

httpx and urllib each understand only part of what people write in `NO_PROXY`, and an entry that is misread sends the
token to the proxy. So the SDK makes this decision itself, once, for every transport.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from urllib.parse import SplitResult

from tensorwire_engine.core.errors import InvalidArguments, brief

_SEPARATORS = re.compile(r"""[\s,;|"']+""")
_HOST_AND_PORT = re.compile(r"(\[.*|[^:]*):(\d{1,5})")
_SHORT_IPV4 = re.compile(r"(\d+(?:\.\d+){0,2})(?:\.|(/\d+))")
_NETWORK_LIKE = re.compile(r"[\d.]+/.*|[\da-f]*:[\da-f:.]*/.*")


def proxy_for(url: SplitResult) -> str | None:
    """The URL of the proxy that the environment, or else the system, sets for `url`. Loopback never has one."""
    host, port = (url.hostname or "").rstrip("."), url.port or (443 if url.scheme == "https" else 80)
    address = _as_address(host)
    if address.is_loopback or address.is_unspecified if address else host.rpartition(".")[2] == "localhost":
        return None
    from urllib.request import getproxies, proxy_bypass  # slow to import

    proxies = getproxies()
    if not (proxy := (proxies.get(url.scheme) or proxies.get("all") or "").strip()):
        return None
    patterns = _exclusions(port)
    if any(_matches(pattern, host) for pattern in patterns) or proxy_bypass(url.netloc):  # the system's own list
        return None
    for pattern in patterns:
        if address and _NETWORK_LIKE.fullmatch(pattern) and not _as_network(pattern):  # it may be meant for this host
            raise InvalidArguments(f"NO_PROXY has {brief(pattern)}, which is not a network such as 10.0.0.0/8")
    return proxy if "://" in proxy else f"http://{proxy}"


def _exclusions(port: int) -> list[str]:
    """The host patterns in `no_proxy` and `NO_PROXY` that apply to this port, without scheme, port or brackets."""
    patterns = []
    for entry in _SEPARATORS.split(f"{os.environ.get('no_proxy', '')},{os.environ.get('NO_PROXY', '')}".lower()):
        entry = entry.rpartition("://")[2].rstrip("/").removesuffix(":*")
        if with_port := _HOST_AND_PORT.fullmatch(entry):
            entry = with_port[1] if int(with_port[2]) == port else ""
        if entry:
            patterns.append(entry.replace("[", "").replace("]", ""))
    return patterns


def _matches(pattern: str, host: str) -> bool:
    if address := _as_address(host):
        network = _as_network(pattern)
        return address in network if network else fnmatchcase(str(address), pattern)
    if pattern == "<local>":  # Windows' word for a name without dots
        return "." not in host
    domain = pattern.removeprefix("*.").strip(".")
    return fnmatchcase(host, domain) or fnmatchcase(host, f"*.{domain}")


def _as_address(host: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        address = ip_address(host.partition("%")[0])
        return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address
    return None


def _as_network(pattern: str) -> IPv4Network | IPv6Network | None:
    """A single address, a CIDR block, or a short form of one: `169.254/16` or `192.168.`."""
    if short := _SHORT_IPV4.fullmatch(pattern):
        octets = short[1].count(".") + 1
        pattern = short[1] + ".0" * (4 - octets) + (short[2] or f"/{8 * octets}")
    with suppress(ValueError):
        return ip_network(_as_address(pattern) or pattern, strict=False)
    return None
