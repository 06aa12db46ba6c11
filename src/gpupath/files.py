"""Writing files so that a failure loses nothing, and finding those that the build made."""

import os
from importlib import metadata
from pathlib import Path

from gpupath.errors import InputError


def built(name: str) -> Path:
    """A native file of the package, which an editable install keeps apart from the source."""
    return Path(str(metadata.distribution("gpupath").locate_file(f"gpupath/{name}")))


def check_writable(path: Path) -> None:
    """Refuse a path that cannot be written, before any long work is spent on its content."""
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder; name a file")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}; create it")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: permission denied; name another place")


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {path}: {error.strerror}") from error


def write_atomically(path: Path, content: bytes) -> None:
    """Leave either the old file or the whole new one."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)  # A pipe or device, such as /dev/stdout, must stay one.
            return
        target = path.resolve()
        partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
        try:
            partial.write_bytes(content)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
