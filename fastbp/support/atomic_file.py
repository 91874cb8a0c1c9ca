"""Writing a file so that the old one stays whole until the new one is."""

import errno
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

WRITE_BITS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


@contextmanager
def writing_atomically(path: str | os.PathLike[str], mode: int = 0o666) -> Iterator[BinaryIO]:
    """A draft that takes the place of `path` if the block ends well.

    A new file gets `mode`, less the umask. One that replaces another gets that one's owner and permissions.
    """
    old = _replaceable(Path(path))
    target = Path(path).resolve()  # through a link, to the file that it names
    draft = target.with_name(f".fastbp-{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "xb", opener=partial(os.open, mode=0o600 if old else mode)) as file:
            if old:
                _inherit_access(draft, old)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _replaceable(path: Path) -> os.stat_result | None:
    """The status of the file at this path, if there is one. A rename would replace anything without asking."""
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(status.st_mode):
        raise IsADirectoryError(errno.EISDIR, "cannot save over a folder", str(path))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "cannot save over a pipe, socket or device: give a regular file's path", str(path))
    if not (status.st_mode & WRITE_BITS and os.access(path, os.W_OK)):  # `access` alone lets root write anything
        raise PermissionError(errno.EACCES, "cannot save over a read-only file", str(path))
    return status


def _inherit_access(draft: Path, old: os.stat_result) -> None:
    if os.name == "posix":
        with suppress(OSError):  # it takes a member of the group to set that, and root to set the owner
            os.chown(draft, -1, old.st_gid)
            os.chown(draft, old.st_uid, -1)
    draft.chmod(stat.S_IMODE(old.st_mode))
