"""The servers that the operator has listed. These are the only addresses that a server asks about a group."""

from __future__ import annotations

import ipaddress
import socket
import ssl
from collections.abc import Iterator
from concurrent.futures import as_completed
from contextlib import suppress
from typing import NamedTuple

import httpx
from pydantic import ValidationError

from tensorwire_engine.compiler.limits import option
from tensorwire_engine.core.errors import InvalidArguments
from tensorwire_engine.core.workers import Workers

from ..settings import Settings
from .schemas import Card, Roster

_LOOPBACK = "127.0.0.1"
_ANSWER_SECONDS = 10
_MOST_AT_ONCE = 64


class Answer(NamedTuple):
    cards: list[Card]
    fault: str | None = None
    """Why the peer told nothing."""


class Peers:
    def __init__(self, settings: Settings) -> None:
        self.urls = [httpx.URL(url) for url in settings.peer]
        self._settings, self._trust = settings, _trust(settings)

    def own_address(self) -> str:
        """The address on which this server's members listen for each other. Blocks."""
        if not self.urls:
            return _LOOPBACK
        with suppress(ValueError):
            if not ipaddress.ip_address(self._settings.host).is_unspecified:
                return self._settings.host
        return next((own for own in self._routes() if not ipaddress.ip_address(own).is_loopback), _LOOPBACK)

    def ask(self, group: str, authorization: str | None) -> Iterator[Answer]:
        """Asks every address of every peer at once, as the client whose header this is. Blocks for each answer.

        The quickest come first, so a caller that has heard enough does not wait for a peer that is down.
        """
        if not self.urls:
            yield Answer([], f"this server lists no peers: {option('peer')} does that")
        headers = {"Authorization": authorization} if authorization else {}
        threads, asked = Workers(_MOST_AT_ONCE, "tensorwire peers"), []
        try:
            for url, addresses in zip(self.urls, threads.map(_addresses, self.urls), strict=True):
                asked += [threads.submit(self._ask, url, address, group, headers) for address in addresses]
                if not addresses:
                    yield Answer([], f"{url} has no address")
            yield from (own.result() for own in as_completed(asked))
        finally:
            threads.shutdown(wait=False)

    def _ask(self, url: httpx.URL, address: str, group: str, headers: dict[str, str]) -> Answer:
        request = httpx.Request(
            "GET",
            url.copy_with(host=address, path=f"/v1/groups/{group}"),
            headers=headers | {"Host": url.netloc.decode()},
            extensions={"sni_hostname": url.host, "timeout": httpx.Timeout(_ANSWER_SECONDS).as_dict()},
        )
        try:
            with httpx.HTTPTransport(verify=self._trust) as transport:  # which knows no redirects and no proxies
                response = transport.handle_request(request)
                if response.status_code == 401:
                    return Answer([], f"{url} does not accept this token")
                if response.status_code != 200:
                    return Answer([], f"{url} answers with status {response.status_code}")
                return Answer(Roster.model_validate_json(response.read()).members)
        except httpx.HTTPError as error:
            return Answer([], f"{url} cannot be reached: {str(error) or type(error).__name__}")
        except ValidationError:
            return Answer([], f"{url} is no tensorwire server of this version")

    def _routes(self) -> Iterator[str]:
        """This machine's end of the route to each peer. Connecting a datagram socket sends nothing."""
        for address in (address for url in self.urls for address in _addresses(url)):
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((address, 1))
                yield probe.getsockname()[0]


def _addresses(url: httpx.URL) -> list[str]:
    """A name stands for all its addresses, as that of a headless Kubernetes service does for its pods."""
    try:
        found = socket.getaddrinfo(url.host, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


def _trust(settings: Settings) -> ssl.SSLContext:
    if not settings.peer:  # loading the system's certificates would slow every server's start
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        return ssl.create_default_context(cafile=settings.peer_ca_file)
    except OSError as error:
        reason = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise InvalidArguments(f"cannot read peer_ca_file {settings.peer_ca_file}: {reason}") from None
