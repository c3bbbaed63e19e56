"""Atomic file writes."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

AnyPath = str | os.PathLike[str]


def check_writable(path: AnyPath) -> None:
    """Raise a ValueError unless a file can be written at `path`. Nothing is changed."""
    target = Path(os.path.realpath(path))
    try:
        if not target.parent.is_dir():
            raise OSError(f"there is no directory {Path(path).parent}")
        with suppress(FileNotFoundError):  # `exists` would also hide that a name is too long
            if not stat.S_ISREG(target.stat().st_mode):
                raise OSError("it is a directory" if target.is_dir() else "it is not a regular file")
            if not os.access(target, os.W_OK):
                raise OSError("it is read-only")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def atomic_write(path: AnyPath) -> Iterator[Path]:
    """Yield a hidden sibling of `path`, with the same suffix, that replaces it if the block succeeds.

    As with `open`, a link is followed, a new file gets the umask's permissions and an old one keeps its own.
    A failed write, as on a full disk, raises an OSError that names `path`.
    """
    check_writable(path)
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".stm-{os.urandom(8).hex()}{Path(path).suffix}")
    try:
        temporary.touch(exist_ok=False)
        if target.exists():
            shutil.copymode(target, temporary)
        mode = temporary.stat().st_mode
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)  # Some writers replace the file with one of mode 0600.
        temporary.replace(target)
    except OSError as error:
        if error.filename is not None and str(error.filename) != str(temporary):
            raise  # The block failed on some other file.
        failure = type(error)(f"cannot write {path}: {error.strerror or error}")
        failure.errno = error.errno
        raise failure from error
    finally:
        temporary.unlink(missing_ok=True)
