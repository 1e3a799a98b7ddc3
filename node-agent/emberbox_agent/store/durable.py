"""Changes to the disk that survive a power cut once they have returned."""

import logging
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

log = logging.getLogger(__name__)

READ_ONLY = 0o444
"""Others may read because a VMM must; the directories keep everyone else out."""


@contextmanager
def opened(path: Path, flags: int = os.O_RDONLY, mode: int = 0o600) -> Iterator[int]:
    """Open a file that is not a symlink."""
    fd = os.open(path, flags | os.O_NOFOLLOW | os.O_CLOEXEC | os.O_NONBLOCK, mode)
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def created(path: Path, mode: int = 0o600) -> Iterator[int]:
    """Create a file, and flush it when the block ends. Its name is durable after `publish`."""
    with opened(path, os.O_RDWR | os.O_CREAT | os.O_EXCL) as fd:
        yield fd
        os.fchmod(fd, mode)
        os.fsync(fd)


@contextmanager
def replacement(path: Path) -> Iterator[Path]:
    """Yield a name to make a flushed file under. It replaces `path` if the block succeeds."""
    temporary = path.with_name(f".{path.name}.new")
    temporary.unlink(missing_ok=True)
    try:
        yield temporary
        publish(temporary, path)
    except BaseException:
        with suppress(OSError):
            temporary.unlink()
        raise


def write_new(path: Path, content: bytes, mode: int = 0o600) -> None:
    with created(path, mode) as fd, open(fd, "wb", closefd=False) as file:
        file.write(content)


def write(path: Path, content: bytes) -> None:
    """A crash leaves the old content or the new."""
    with replacement(path) as temporary:
        write_new(temporary, content)


def read(path: Path) -> bytes:
    with opened(path) as fd, open(fd, "rb", closefd=False) as file:
        return file.read()


def publish(staged: Path, path: Path) -> None:
    if staged.is_dir():
        sync(staged)
    staged.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    with opened(path) as fd:
        os.fsync(fd)


def make_directory(path: Path) -> None:
    """It ends up private, and is refused if it is a symlink."""
    path.mkdir(mode=0o700, exist_ok=True)
    if path.is_symlink():
        raise NotADirectoryError(f"{path} is a symlink, which the store does not follow")
    path.chmod(0o700)
    sync(path.parent)


def remove(directory: Path) -> None:
    """Not flushed: what a power cut brings back is garbage, which the next start removes."""
    try:
        if os.path.lexists(directory):
            shutil.rmtree(directory)
    except RecursionError:
        # An image or a VMM can nest directories deeper than Python recurses.
        removal = subprocess.run(["rm", "-rf", "--one-file-system", "--", directory], capture_output=True)
        if removal.returncode:
            raise OSError(
                f"cannot remove {directory}: {removal.stderr[-200:].decode(errors='replace')}"
            ) from None


def discard(directory: Path) -> None:
    """For scratch work, where a failure to clean up must not hide or undo the work's own result."""
    try:
        remove(directory)
    except OSError as error:
        log.warning("%s stays until the agent next starts: %s", directory, error)
