"""List the values that --target takes."""

from __future__ import annotations

import argparse
import textwrap

from rowmax import target


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--all", action="store_true", help="also list every CPU that LLVM knows")


def run(options: argparse.Namespace) -> None:
    rows = target.listing()
    width = max(len(name) for name, _ in rows)
    for name, description in rows:
        print(f"{name:<{width}}  {description}")
    if not options.all:
        print("\ncpu:NAME takes any x86-64 or Arm CPU of LLVM; `rowmax targets --all` lists them.")
        return
    for architecture, names in target.cpu_names().items():
        listed = textwrap.wrap(" ".join(f"cpu:{name}" for name in names), 100, break_on_hyphens=False)
        print(f"\n{architecture}:", *listed, sep="\n  ")
