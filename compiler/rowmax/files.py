"""Writing a user's file."""

from __future__ import annotations

import contextlib
import os
import secrets
from pathlib import Path

from rowmax.errors import ArgumentError


def write_atomically(path: str | os.PathLike[str], contents: bytes) -> None:
    """Replace a file whole or not at all. A device or a pipe is written directly."""
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".rowmax-{secrets.token_hex(8)}")
    try:
        if Path(path).exists() and not Path(path).is_file():
            Path(path).write_bytes(contents)
        else:
            temporary.write_bytes(contents)
            temporary.replace(target)
    except OSError as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise ArgumentError(f"cannot write {os.fspath(path)}: {error.strerror}") from None
