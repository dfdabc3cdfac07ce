"""Writing a user's files."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Mapping
from pathlib import Path

from rowmax.errors import ArgumentError, ArgumentTypeError


def write_atomically(path: str | os.PathLike[str], contents: bytes) -> None:
    """Replace a file whole or not at all. A device or a pipe is written directly."""
    if not isinstance(path, str | os.PathLike):
        raise ArgumentTypeError(f"path is a {type(path).__name__}; it must be text or a Path")
    write_together({os.fspath(path): contents})


def write_together(contents: Mapping[str, bytes]) -> None:
    """Write several files. None is replaced until all are on the disk."""
    staged: dict[str, Path] = {}
    path = ""
    try:
        for path, data in contents.items():
            if Path(path).exists() and not Path(path).is_file():
                Path(path).write_bytes(data)
                continue
            staged[path] = Path(os.path.realpath(path)).with_name(f".rowmax-{secrets.token_hex(8)}")
            staged[path].write_bytes(data)
            with contextlib.suppress(OSError):
                shutil.copymode(path, staged[path])
        for path, temporary in staged.items():
            temporary.replace(os.path.realpath(path))
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None
    finally:
        for temporary in staged.values():
            with contextlib.suppress(OSError):
                temporary.unlink()
