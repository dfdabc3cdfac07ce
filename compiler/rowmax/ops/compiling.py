"""The kernel behind an operation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rowmax.api.call import check_arrays, described, kernel_for
from rowmax.descriptions.derivatives import part_of
from rowmax.errors import ArgumentTypeError
from rowmax.kernel import Kernel
from rowmax.ops.packed_weights import PackedWeights
from rowmax.target import Target


def compile(
    operation: Callable[..., Any],
    /,
    *arguments: Any,
    target: str = "cpu",
    part: str = "inference",
    wrt: Sequence[str] = (),
    **options: Any,
) -> Kernel:
    """The kernel that `operation(*arguments, **options)` would run on `target`, to save, inspect or emulate.

    `operation` is a function of `rowmax.ops`, `rowmax.append_kv` or `rowmax.merge_attention`. The arrays are
    only examples: the kernel takes any batch size and length. It takes the same arrays under the same names.

    Args:
        part: "backward" takes the arrays and the gradients of the results, and gives those of the arrays.
        wrt: For that part, the optional gradients that are wanted, such as "cos" or "operand0".
    """
    module = getattr(operation, "__module__", None) or ""
    if operation is compile or not (module.startswith("rowmax.ops.") or module == "rowmax.api.serving"):
        raise ArgumentTypeError(
            f"operation is {operation!r}; it must be a function of rowmax.ops, rowmax.append_kv or "
            "rowmax.merge_attention (rowmax.compile compiles attention)"
        )
    call = described(operation, *arguments, **options)
    if any(isinstance(value, PackedWeights) for value in (*arguments, *options.values())):
        raise ArgumentTypeError("a compiled kernel cannot take packed weights; give it plain arrays")
    description = part_of(call.description, part, wrt)
    if description is call.description:
        return kernel_for(call, target, are_examples=True)
    check_arrays(call, None, are_examples=True)
    return Kernel(description, Target.parse(target))
