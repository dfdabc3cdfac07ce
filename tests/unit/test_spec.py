"""Mistakes in describing an attention."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from rowmax import AttentionSpec, RowmaxError


def test_replace_does_not_carry_the_default_scale_to_another_head_dim():
    spec = replace(AttentionSpec(64), causal=True)
    assert spec.scale == 0.125 and spec == AttentionSpec(64, causal=True, scale=0.125)
    for source in (spec, pickle.loads(pickle.dumps(spec))):
        with pytest.raises(RowmaxError, match="default of another head dim"):
            replace(source, head_dim=16, value_dim=16)
    assert replace(spec, head_dim=16, scale=None).scale == 0.25
    assert replace(spec, head_dim=16, scale=float(spec.scale)).scale == 0.125
    assert replace(AttentionSpec(64, scale=0.125), head_dim=16).scale == 0.125


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mask": np.ones((4, 4), bool)}, "mask is an array; a spec takes its element type"),
        ({"kv_lengths": np.arange(300)}, "kv_lengths is an array; a spec takes True"),
        ({"sinks": [0.5]}, "sinks is an array"),
        ({"q_heads": 8, "group": 3}, "8 heads, which is not a multiple of the group, 3"),
        ({"q_heads": 2, "group": 4}, "2 heads, which is not a multiple of the group, 4"),
        ({"q_heads": 8, "kv_heads": 4, "group": 4}, "group is 4, but there are 8 and 4 heads"),
    ],
)
def test_refusals(fields, message):
    with pytest.raises(RowmaxError, match=message):
        AttentionSpec(8, **fields)


def test_numpy_scalars_and_types_are_not_arrays():
    spec = AttentionSpec(8, mask=np.float16, sinks=np.True_)
    assert (spec.mask, spec.sinks) == ("float16", True)
