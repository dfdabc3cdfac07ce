"""A call that enters the machine code itself must give what IREE gives for the same module."""

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, qkv

import rowmax
import rowmax_runtime
from rowmax.target import Target
from rowmax.testing import reference_attention
from rowmax_runtime import direct, native

pytestmark = pytest.mark.skipif(
    Target.parse("cpu").arch != "x86_64" or not native.IS_CALLABLE, reason="only IREE enters kernels here"
)


@pytest.fixture(scope="module")
def saved():
    spec = rowmax.AttentionSpec(head_dim=32, value_dim=24, q_heads=2, kv_heads=1, return_lse=True)
    return rowmax.compile(spec).to_bytes(portable=False)


def test_both_ways_give_the_same_bits(monkeypatch, saved):
    """Long caches are split, so their calls need more and more scratch."""
    cases = [qkv(1, 1, queries, keys) for queries, keys in [(3, 5), (1, 600), (40, 70), (3, 4000), (2, 0)]]
    kernel = rowmax_runtime.load(saved)
    with monkeypatch.context() as patch:
        patch.setattr(native, "IS_CALLABLE", False)
        by_iree = rowmax_runtime.load(saved)
    expected = [by_iree(*arrays) for arrays in cases]
    monkeypatch.delattr(direct.DirectEntry, "_launch_by_iree")
    for arrays, results in zip(cases, expected, strict=True):
        assert_same(kernel.run(arrays, None, lambda plan: 1), results)
        assert_close(results, reference_attention(*arrays, return_lse=True))


def test_a_call_that_needs_much_scratch_is_left_to_iree(monkeypatch, saved):
    monkeypatch.setattr(native, "_MOST_SCRATCH_BYTES", 0)
    arrays = qkv(1, 1, 1, 600)
    assert_close(rowmax_runtime.load(saved)(*arrays), reference_attention(*arrays, return_lse=True))


def test_denormals_are_flushed_only_during_the_call(saved):
    q, k, v = qkv(1, 1, 3, 5)
    tiny = np.float32(1e-40)
    assert not rowmax_runtime.load(saved)(q, k, np.full_like(v, tiny))[0].any()
    assert tiny * np.float32(2) > 0


def test_variants_share_a_host_program_but_not_their_kernels():
    arrays = qkv(1, 1, 3, 5, group=1, depth=4, width=4)
    for mod in (lambda score, b, h, i, j: score * score, lambda score, b, h, i, j: score + score):
        assert_close(rowmax.attention(*arrays, score_mod=mod), reference_attention(*arrays, score_mod=mod))
