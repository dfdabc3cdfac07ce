"""The errors of the compiler, beside those it shares with the runtime."""

from rowmax_runtime.errors import ArgumentError, ArgumentTypeError, LoadError, RowmaxError

__all__ = [
    "ArgumentError",
    "ArgumentTypeError",
    "CompileError",
    "LoadError",
    "LoweringError",
    "RowmaxError",
    "TraceError",
]


class TraceError(RowmaxError, TypeError):
    """A mod did something that cannot be turned into an expression."""


class LoweringError(RowmaxError, ValueError):
    """The IR is invalid, or holds something that the passes or the target cannot lower."""


class CompileError(RowmaxError, RuntimeError):
    """iree-compile failed or ran out of time."""
