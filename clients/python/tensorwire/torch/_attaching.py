"""Downloads the values that exist only in a session, before it closes or the interpreter exits."""

from __future__ import annotations

import atexit
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial

from tensorwire_engine.core.errors import TensorwireError, Unavailable

from .._session.session import Session
from ._mirrors import LOCK, SHOWS_PROGRESS, download, forget, newer_in, wait_for


def attach(session: Session, shows_progress: bool) -> None:
    """Call it before the session gets its first replica."""
    if session not in SHOWS_PROGRESS:
        session._before_close.append(partial(_detach, weakref.ref(session)))
        atexit.unregister(_detach_all)  # the last handler runs first, and the session has one that ends it
        atexit.register(_detach_all)
    SHOWS_PROGRESS[session] = shows_progress


def release_orphans(session: Session) -> None:
    """Downloads what dropped trainers have left on the server, which frees its memory there."""
    download(own for own in newer_in(session) if not any(copy.session is session for copy in own.copies))


def _detach(reference: Callable[[], Session | None]) -> None:
    with LOCK:
        if (session := reference()) is None:
            return
        if stale := newer_in(session):
            try:
                wait_for(session)
            except Unavailable:
                raise
            except TensorwireError:  # work that failed unawaited has changed no weight, and must not stop the download
                pass
            download(stale)
        forget(session)


def _detach_all() -> None:
    """Python prints what this raises, so a script's last steps cannot fail unnoticed."""
    with ExitStack() as last:
        for session in list(SHOWS_PROGRESS):
            SHOWS_PROGRESS[session] = False  # it takes a thread, which cannot start at exit
            if not ((queue := session._queue).driver.is_closed or queue.driver.is_inherited):
                last.callback(_finish, session)  # so that one session's failure does not stop the others


def _finish(session: Session) -> None:
    queue = session._queue
    with suppress(Unavailable):  # as in `close`: only what needs this server fails
        queue.driver.run(queue.await_labelled())
    _detach(weakref.ref(session))
    queue.driver.run(queue.finish_labelled())
