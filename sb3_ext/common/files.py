"""Writing files so that a kill never leaves half of one."""

import glob
import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedWriter
from pathlib import Path

PARTIAL_SUFFIX = ".partial"


def _clear_leftovers(path: Path, until_written: ExitStack) -> None:
    """Each writer shares a lock on the folder, which a kill frees. So whoever gets it alone finds only dead writers' files."""
    # Windows has no such lock, and some network drives refuse it.
    with suppress(ImportError, OSError):
        import fcntl

        until_written.callback(os.close, folder := os.open(path.parent, os.O_RDONLY))
        with suppress(OSError):
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'?' * 8}{PARTIAL_SUFFIX}"):
                leftover.unlink()
        fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)


@contextmanager
def atomic_write(path: Path) -> Iterator[BufferedWriter]:
    """A binary file that replaces ``path`` only once it is whole and on disk. It keeps the owner and the permissions."""
    # Through a link, the file that it points to is written, and the link stays.
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial, old = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"), path.exists() and path.stat()
    with ExitStack() as until_written:
        _clear_leftovers(path, until_written)
        until_written.callback(partial.unlink, missing_ok=True)
        partial.touch(0o600 if old else 0o666)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if old:
            # Only root can give a file away, and some drives have no permissions.
            with suppress(AttributeError, OSError):
                os.chown(partial, old.st_uid if os.geteuid() == 0 else -1, old.st_gid)
            with suppress(OSError):
                partial.chmod(stat.S_IMODE(old.st_mode))
        partial.replace(path)
