"""Listening sockets and their addresses, in IPv4 and IPv6."""

from __future__ import annotations

import socket

from tensorwire_engine.core.errors import Unavailable

_EVERY_ADDRESS = "::"


def listen(host: str, port: int) -> socket.socket:
    """`::` is every address of both families, or those of IPv4 on a machine without IPv6."""
    if host == _EVERY_ADDRESS and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == _EVERY_ADDRESS)
    except OSError as error:
        raise Unavailable(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    # Connections inherit it. Without it an answer's body waits 40 ms for the acknowledgement of its headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
