"""Advisory locks among the processes that share a folder."""

from __future__ import annotations

import sys
from typing import IO

if sys.platform != "win32":
    import fcntl


def try_lock(file: IO[bytes], *, shared: bool = False, wait: bool = False) -> bool:
    """Returns False if a conflicting lock is held. The lock lasts until the file is closed or the process dies."""
    if sys.platform != "win32":
        try:
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
        except OSError as error:  # any other error is from a file system without locks, such as some Lustre mounts
            return not isinstance(error, BlockingIOError)
    return True
