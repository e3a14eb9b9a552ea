"""Keeps web pages from driving a server that has no token.

Any page can send a request to any address, but the browser then adds an Origin header, which gives it away. To read
answers too, a page makes its own DNS name resolve to the server (DNS rebinding), and that name is then in the Host
header. IP addresses and `localhost` cannot be rebound, so they are always accepted as the Host.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping
from functools import lru_cache

from tensorwire_engine.compiler.limits import option
from tensorwire_engine.core.errors import Forbidden, brief

from ..settings import Settings, host_of, is_loopback


class BrowserGuard:
    def __init__(self, settings: Settings) -> None:
        self._allowed = set(settings.allowed_hosts)
        # Beyond loopback, non-browser clients come through proxies and services whose names the server cannot know.
        self._checks_every_client = bool(self._allowed) or is_loopback(settings.host)

    def check(self, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if origin is not None and origin.partition("://")[2].lower() != host.lower():
            raise Forbidden(f"a server without a token takes no requests from web pages, such as {brief(origin)}")
        if (self._checks_every_client or origin is not None) and not self._is_allowed(host_of(host)):
            raise Forbidden(
                f"a server without a token does not answer to the name {brief(host)}: give it a token, or add the "
                f"name to {option('allowed_hosts')}"
            )

    def _is_allowed(self, name: str) -> bool:
        return _needs_no_dns(name) or name in self._allowed or "*" in self._allowed


@lru_cache(64)
def _needs_no_dns(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.rpartition(".")[2] in ("localhost", "")
    return True
