"""A server's URL and token, and the route to it."""

from __future__ import annotations

import asyncio
import os
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, urlsplit

from tensorwire_engine.core.errors import InvalidArguments, Unavailable, brief

from .effects import Overdue, Unreachable
from .proxies import proxy_for

if TYPE_CHECKING:
    import httpx


class Address:
    """All that a transport needs to reach one server. Every driver of a session shares it."""

    def __init__(
        self,
        url: str,
        token: str | None,
        ca_file: str | os.PathLike[str] | None = None,
        client: httpx.Client | httpx.AsyncClient | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
    ) -> None:
        """`client` is the user's own, and `loop` is the event loop in which an `AsyncClient` runs."""
        self.url = url.strip().rstrip("/")
        self.parts = _parse(self.url)
        self.host = self.parts.hostname or ""
        if token and not (token.isascii() and token.isprintable() and token == token.strip()):
            raise InvalidArguments("a token is printable ASCII, with no space or line break at its ends")
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}
        self.ca_file = ca_file or os.environ.get("TENSORWIRE_CA_FILE") or None
        self.client, self.loop = client, loop
        self.proxy = None if client else proxy_for(self.parts)

    @property
    def is_direct(self) -> bool:
        """Whether a plain socket reaches the server: there is no TLS, no proxy, and no client of the user's."""
        return self.parts.scheme == "http" and not self.proxy and not self.client

    def unreachable(self, error: Exception) -> Unreachable:
        is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error) and not (self.ca_file or self.client)
        hint = "; give its authority's certificate as ca_file or TENSORWIRE_CA_FILE" if is_untrusted else ""
        route = " through the proxy (NO_PROXY lists the hosts that need none)" if self.proxy else ""
        return Unreachable(f"cannot reach {self.url}{route}: {str(error) or 'timed out'}{hint}")

    def overdue(self) -> Overdue:
        return Overdue(f"{self.url} does not answer")

    def lost(self, error: Exception) -> Unavailable:
        return Unavailable(f"lost the connection to {self.url}: {str(error) or type(error).__name__}")


def _parse(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = url.isascii() and url.isprintable() and not set(url) & set(" @?#")
        if parts.scheme in ("http", "https") and (parts.hostname or "").encode("idna") and parts.port != 0 and is_plain:
            return parts
    raise InvalidArguments(f"a server's URL looks like http://host:8470, got {brief(url.rpartition('@')[2])}")
