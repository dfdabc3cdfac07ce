"""Show or clear the cache of compiled kernels.

ROWMAX_CACHE_DIR sets its folder, and ROWMAX_CACHE_MB its size limit.
"""

from __future__ import annotations

import argparse

from rowmax import cache
from rowmax.errors import ArgumentError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("info", "clear"), default="info", help="default: info")


def run(options: argparse.Namespace) -> None:
    info = cache.info()
    if options.action == "clear":
        removed = cache.clear()
        print(f"removed {removed} of {info.entries} entries from {info.directory}")
        if removed < info.entries and cache.info().entries:
            raise ArgumentError(f"some entries could not be removed; is {info.directory} read-only?")
    else:
        print(f"folder   {info.directory}")
        print(f"entries  {info.entries}")
        print(f"size     {info.size / 2**20:.1f} MB of at most {info.limit / 2**20:.0f} MB")
