"""The server's log, as text or as JSON. Each line that a request causes carries that request's id."""

from __future__ import annotations

import json
import logging
import random
import re
import time
from contextvars import ContextVar
from typing import Literal

REQUEST_ID_HEADER = "X-Request-Id"

Format = Literal["text", "json"]

_request_id: ContextVar[str | None] = ContextVar("request_id", default=None)
_PLAIN_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")  # has no dot, so a session id never matches
_random = random.Random()  # the global generator belongs to the application that embeds the server


def begin_request(given_id: str) -> str:
    """Sets the current task's request id: the client's or proxy's if it is safe to log, and otherwise a random one."""
    id = given_id if _PLAIN_ID.fullmatch(given_id) else _random.randbytes(8).hex()
    _request_id.set(id)
    return id


def log_everything(format: Format) -> None:
    """Configures the root logger, for a server that has its process to itself."""
    logging.basicConfig(handlers=[_handler(format)], force=True)
    logging.captureWarnings(True)
    logging.getLogger("tensorwire").setLevel(logging.INFO)


def log_verbose_lines(format: Format) -> None:
    """Configures only the verbose logger, for an embedded server. The host application controls all other logging."""
    logger = logging.getLogger("tensorwire.verbose")
    logger.handlers, logger.propagate = [_handler(format)], False
    logger.setLevel(logging.INFO)


def as_json(message: str, level: str = "INFO", **fields: object) -> str:
    return json.dumps({"time": _now(), "level": level, "message": message, **fields})


def _handler(format: Format) -> logging.Handler:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if format == "json" else _Text())
    return handler


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{_now()} {record.levelname} [{_request_id.get() or '-'}] {super().format(record)}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        request = {"request_id": id} if (id := _request_id.get()) else {}
        return as_json(super().format(record), record.levelname, **request, **getattr(record, "fields", {}))


def _now() -> str:
    seconds, milliseconds = divmod(time.time_ns() // 10**6, 1000)
    return time.strftime(f"%Y-%m-%dT%H:%M:%S.{milliseconds:03}Z", time.gmtime(seconds))
