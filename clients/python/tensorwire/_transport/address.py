"""Where a server is, and what every request to it carries."""

from __future__ import annotations

import ipaddress
import os
from contextlib import suppress
from urllib.parse import SplitResult, urlsplit

from tensorwire_engine.core.errors import InvalidArguments, Unavailable, brief

from .effects import Overdue, Unreachable

CONNECT_SECONDS = 10
SILENCE_SECONDS = 120


class Address:
    def __init__(self, url: str, token: str | None, ca_file: str | os.PathLike[str] | None = None) -> None:
        self.ca_file = ca_file or os.environ.get("TENSORWIRE_CA_FILE") or None
        self.url = url.rstrip("/")
        self.parts = _parse(self.url)
        self.host = self.parts.hostname or ""
        if token and not (token.isascii() and token.isprintable() and token == token.strip()):
            raise InvalidArguments("a token is printable ASCII, with no space or line break at its ends")
        self.headers = {"Authorization": f"Bearer {token}"} if token else {}

    @property
    def is_loopback(self) -> bool:
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host.rstrip(".").rpartition(".")[2] == "localhost"
        return address.is_loopback or address.is_unspecified

    @property
    def is_direct(self) -> bool:
        """Whether it is reached with neither TLS nor a proxy."""
        if self.parts.scheme == "https":
            return False
        if self.is_loopback:
            return True
        from urllib.request import getproxies, proxy_bypass  # slow to import

        return not getproxies().keys() & {"http", "all"} or bool(proxy_bypass(self.parts.netloc))

    def unreachable(self, error: Exception) -> Unreachable:
        is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error) and not self.ca_file
        hint = "; give its authority's certificate as ca_file or TENSORWIRE_CA_FILE" if is_untrusted else ""
        return Unreachable(f"cannot reach {self.url}: {str(error) or 'timed out'}{hint}")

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
