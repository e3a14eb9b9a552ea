"""Keeps the machine's other users away from a server that has no token.

Any user can connect to a loopback port, and could then list the sessions and read their tensors. Linux reports who owns
the client's socket through sock_diag(7), the interface that `ss` uses.
"""

from __future__ import annotations

import os
import socket
import struct
import sys

from tensorwire_engine.core.errors import Forbidden

Address = tuple[str, int]

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF
_HEADER = struct.Struct("=IHH8x")  # nlmsghdr: length, type, flags
_QUERY = struct.Struct("=BBxxI2s2s16s16s4xII")  # inet_diag_req_v2: family, protocol, states, ports, addresses, cookie
_REPLY = struct.Struct("=64xII")  # inet_diag_msg: uid, inode


def can_identify_users() -> bool:
    """False on other systems than Linux, and in sandboxes without sock_diag."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return _socket_owner(probe.getsockname(), ("0.0.0.0", 0)) is not None


def check_same_user(client: Address | None, server: Address | None) -> None:
    """Admits the server's own user, and root, who can read the server's memory anyway."""
    if not (client and server and _socket_owner(client, server) in (os.geteuid(), 0)):
        raise Forbidden(
            "a server without a token serves only the user who started it: give it a token, or pass --no-auth to "
            "open it to every user of its machine"
        )


def _socket_owner(local: Address, remote: Address) -> int | None:
    """The user id of the process that made this TCP socket, or None if no process has it open."""
    if sys.platform != "linux":
        return None
    family = socket.AF_INET6 if ":" in local[0] else socket.AF_INET
    ports = (port.to_bytes(2, "big") for _, port in (local, remote))
    hosts = (socket.inet_pton(family, host) for host, _ in (local, remote))
    query = _QUERY.pack(family, socket.IPPROTO_TCP, _ANY, *ports, *hosts, _ANY, _ANY)
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
            kernel.send(_HEADER.pack(_HEADER.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST) + query)
            reply = kernel.recv(4096, socket.MSG_DONTWAIT)  # the kernel answers during `send`
    except OSError:
        return None
    if _HEADER.unpack_from(reply)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    uid, inode = _REPLY.unpack_from(reply, _HEADER.size)
    return uid if inode else None  # the kernel reports a closed socket as root's
