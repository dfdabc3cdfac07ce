"""rowmax compiles attention: any variant as one fused kernel, for CPUs and GPUs."""

from rowmax import mods, testing
from rowmax.api.attention import attention, paged_attention, varlen_attention
from rowmax.api.compile import compile
from rowmax.errors import RowmaxError
from rowmax.kernel import Kernel
from rowmax.spec import AttentionSpec
from rowmax.trace.table import table
from rowmax_runtime import get_num_threads, set_num_threads

__version__ = "0.1.0"

__all__ = [
    "AttentionSpec",
    "Kernel",
    "RowmaxError",
    "attention",
    "compile",
    "get_num_threads",
    "mods",
    "paged_attention",
    "set_num_threads",
    "table",
    "testing",
    "varlen_attention",
]
