"""The server as a PyTorch device. docs/architecture.md says how the parts fit together."""

from __future__ import annotations

from typing import Unpack

import torch

from tensorwire_engine.core.errors import InvalidArguments

from ..._session.connect import Options, connect
from ..._session.session import Session
from .libraries import lightning_strategy
from .memory import NAME
from .on_client import FallbackWarning
from .registration import register
from .server import Server
from .tape import RECORDER

__all__ = ["FallbackWarning", "device", "lightning_strategy"]


def device(session: Session | str | None = None, /, **options: Unpack[Options]) -> torch.device:
    """The `torch.device` whose tensors live in this session.

    Given a URL or options in place of a session, it connects as `tensorwire.connect` does. Given nothing, it keeps the
    session that the device has, or else starts a server in this process. There is one such device in a process, so
    after a call with another session, tensors move there when they are next used.
    """
    if not (session is None or isinstance(session, str)) and options:
        raise InvalidArguments(f"{', '.join(options)}: a session is connected already, so it takes no options")
    register()
    # Autograd has a thread only for the devices that existed at its first backward pass.
    torch.autograd.set_multithreading_enabled(False)
    if session is not None or options or not RECORDER.is_connected:
        opened = connect(session, **options) if session is None or isinstance(session, str) else session
        if not (RECORDER.is_connected and RECORDER.server.session is opened):
            RECORDER.connect(Server(opened))
    return torch.device(NAME, 0)
