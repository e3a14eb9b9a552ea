"""Shows progress on standard error for slow steps only."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeElapsedColumn

PATIENCE_SECONDS = 2.0


@contextmanager
def progress(what: str, enabled: bool, total_bytes: int | None = None) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each count of bytes done. A terminal gets a bar, and a log gets one line."""
    if not enabled:
        yield lambda count: None
        return
    console, label = Console(stderr=True), f"tensorwire: {what}"
    amount = [DownloadColumn()] if total_bytes else []
    bar = Progress(
        TextColumn(label),
        BarColumn(),
        *amount,
        TimeElapsedColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
    )
    task = bar.add_task(what, total=total_bytes)
    is_live = console.is_terminal or console.is_jupyter
    timer = threading.Timer(PATIENCE_SECONDS, bar.start if is_live else lambda: console.out(f"{label}..."))
    timer.start()
    try:
        yield lambda count: bar.advance(task, count)
    finally:
        timer.cancel()
        timer.join()
        if bar.live.is_started:
            bar.stop()
