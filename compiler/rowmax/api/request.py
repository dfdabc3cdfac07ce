"""From a call's options to its kernel, which is compiled only for arrays that it would accept."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rowmax.api.compile import attention_kernel
from rowmax.builders.attention_signature import describe
from rowmax.builders.signature import to_json
from rowmax.builders.variant import Mods
from rowmax.kernel import Kernel
from rowmax.spec import AttentionSpec
from rowmax.target import Target
from rowmax_runtime import arguments, arrays, checks
from rowmax_runtime.signature import Signature

_FIELDS = (
    *("head_dim", "value_dim", "group", "page_size", "dtype", "kv_dtype", "out_dtype", "mask"),
    *("kv_lengths", "sinks", "k_scale", "v_scale"),
    *("form", "layout", "scale", "causal", "window", "softcap", "return_lse"),
)


@dataclass
class Request:
    """A kind of call."""

    spec: AttentionSpec
    mods: Mods
    target: Target
    kernel: Kernel | None = None

    def compile(self, operands: Sequence[Any], out: Any) -> Kernel:
        """Compiling takes seconds, so a mistake in the arrays is reported first."""
        if not any(map(arrays.device_of, (*operands, out))):
            self._check(operands, out)
        self.kernel = attention_kernel(self.spec, self.mods, self.target)
        return self.kernel

    def _check(self, operands: Sequence[Any], out: Any) -> None:
        described = json.loads(to_json(*describe(self.spec, self.mods)))
        signature = Signature({"function": "main", **described})
        given = list(map(arguments.accept, signature.arguments, operands))
        sizes = signature.bind([array.shape for array in given])
        if out is not None:
            target = arguments.writable(out, "out")
            arguments.check_out(signature, target.dtype, target.shape, signature.result_shapes(sizes)[0])
        for check in checks.parse(described["checks"], signature):
            check(given, sizes)


def request(mods: Mods | None, target: Any, *fields: Any) -> Request:
    """`fields` are the spec's, in the order of `_FIELDS`. Spellings of one kind of call share a request."""
    return _shared(
        AttentionSpec(**dict(zip(_FIELDS, fields, strict=True))), mods or Mods(), Target.parse(target)
    )


_shared = functools.lru_cache(maxsize=256)(Request)
remembered_request = functools.lru_cache(maxsize=256, typed=True)(request)
