"""Keeps web pages from driving a server that has no token.

A page may send requests to any address, and then the browser states its Origin. To read answers too, a page has its own
name resolve to the server, and then that name is the Host. An IP address cannot be made to move like that.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping
from functools import lru_cache

from tensorwire_engine.compiler.limits import option
from tensorwire_engine.core.errors import Forbidden, brief

from ..settings import Settings, is_loopback


class BrowserGuard:
    def __init__(self, settings: Settings) -> None:
        self._allowed = {_name_of(entry.strip()) for entry in (settings.allowed_hosts or "").split(",")} - {""}
        # Beyond loopback, programs come through proxies and services whose names the server cannot know.
        self._checks_programs = bool(self._allowed) or is_loopback(settings.host)

    def check(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise Forbidden(f"a server without a token takes no requests from web pages, such as {brief(origin)}")
        if (self._checks_programs or origin is not None) and not self._is_ours(_name_of(host)):
            raise Forbidden(
                f"a server without a token does not answer to the name {brief(host)}: give it a token, or add the "
                f"name to {option('allowed_hosts')}"
            )

    def _is_ours(self, name: str) -> bool:
        return _is_fixed(name) or name in self._allowed or "*" in self._allowed


def _name_of(host: str) -> str:
    return (host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]).lower().rstrip(".")


@lru_cache(64)
def _is_fixed(name: str) -> bool:
    """Whether no one's DNS decides where it leads."""
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.rpartition(".")[2] in ("localhost", "")
    return True
