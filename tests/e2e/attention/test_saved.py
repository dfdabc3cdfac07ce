"""Kernels compiled ahead of time: loaded by the runtime, run by IREE's own tool, and built for other CPUs."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.arrays import assert_close, assert_same, coin, qkv
from support.forms import offsets, pack, to_pages, varlen_reference
from support.variants import everything

import rowmax
import rowmax_runtime
from rowmax import AttentionSpec
from rowmax.errors import ArgumentError
from rowmax.testing import reference_attention

DIMS = {"head_dim": 32, "value_dim": 24}


def stock_run(path, *arrays, results=1):
    """Through iree-run-module, which takes the plain entry."""
    command = [Path(sys.executable).with_name("iree-run-module"), "--device=local-task", f"--module={path}"]
    for number, array in enumerate(arrays):
        np.save(path.with_name(f"in{number}.npy"), array)
        command.append(f"--input=@{path.with_name(f'in{number}.npy')}")
    outputs = [path.with_name(f"out{number}.npy") for number in range(results)]
    command += [f"--output=@{output}" for output in outputs]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    if done.returncode:
        assert done.returncode > 0, "it crashed"
        raise ValueError(done.stderr)
    return tuple(map(np.load, outputs))


def saved(tmp_path, **fields):
    rowmax.compile(AttentionSpec(**DIMS | fields)).save(tmp_path / "a.vmfb")
    return tmp_path / "a.vmfb"


def test_dense_kernel(tmp_path, sizes):
    path, arrays = saved(tmp_path, group=2, return_lse=True), qkv(*sizes)
    result = rowmax_runtime.load(path)(*arrays)
    assert_close(result, reference_attention(*arrays, return_lse=True))
    assert_same(stock_run(path, *arrays, results=2), result)


def test_sizes_that_disagree_are_refused_by_the_module_itself(tmp_path):
    path, (q, k, v) = saved(tmp_path, group=2, return_lse=True), qkv(2, 2, 3, 5)
    for wrong in ((q, k, v[:, :, :4]), (q[:, :3], k, v), (q, k[:1], v[:1])):
        with pytest.raises(ValueError, match="does not match"):
            stock_run(path, *wrong)


def serving_kernel(tmp_path, options, **fields):
    flags = dict.fromkeys(("kv_lengths", "sinks", "k_scale", "v_scale"), True)
    return saved(tmp_path, group=2, **options | flags | {"mask": "float32"} | fields)


@pytest.mark.full
def test_paged_kernel(tmp_path):
    (q, k, v), lengths = qkv(1, 1, 1, 1100), np.int32([1003])
    options = everything(1, 2, 1, 1100)
    path, pages = serving_kernel(tmp_path, options, form="paged"), to_pages(k, v, lengths, 7)
    kernel, one = rowmax_runtime.load(path), np.ones(1, np.float32)
    named = {"mask": options["mask"], "sinks": options["sinks"], "k_scale": one, "v_scale": one}
    result = kernel(q, *pages, kv_lengths=lengths, **named)
    assert_close(result, reference_attention(q, k, v, kv_lengths=lengths, **options))
    others = (*named.values(), np.float32([0.5, 1.5]))
    assert_same(stock_run(path, q, *pages, lengths, *others, results=2), result)

    wild, beyond = np.full_like(pages[2], 2**30), np.int32([2**30])
    for table, length in ((wild, lengths), (-wild, lengths), (pages[2], beyond), (pages[2], -beyond)):
        with pytest.raises(ArgumentError, match=r"page_table|kv_lengths"):
            kernel(q, *pages[:2], table, length, **named)
        stock_run(
            path, q, *pages[:2], table, length, *others, results=2
        )  # It checks less, but stays in bounds.


@pytest.mark.full
def test_varlen_kernel(tmp_path):
    queries, keys = [9, 1], np.int32([30, 1100])
    (q, k, v), options = qkv(2, 1, 9, 1100), everything(2, 2, 9, 1100)
    path = serving_kernel(tmp_path, options, form="varlen")
    tokens, one = (pack(q, queries), pack(k, keys), pack(v, keys)), np.ones(1, np.float32)
    others = (offsets(keys), keys, options["mask"], options["sinks"], one, one)
    kernel = rowmax_runtime.load(path)
    result = kernel(*tokens, offsets(queries), *others)
    assert_close(result, varlen_reference(q, k, v, queries, keys, **options))
    table = np.float32([0.5, 1.5])
    assert_same(stock_run(path, *tokens, offsets(queries), *others, table, results=2), result)
    for wrong in (np.int32([0, 2**30, 10]), np.int32([5, -(2**30), 3])):
        with pytest.raises(ArgumentError, match="cu_seqlens_q"):
            kernel(*tokens, wrong, *others)
        stock_run(path, *tokens, wrong, *others, table, results=2)


def test_head_counts_may_stay_dynamic():
    kernel = rowmax.compile(AttentionSpec(**DIMS, causal=True))
    for group, length in ((1, 3), (3, 1), (5, 70)):
        arrays = qkv(2, 2, length, length, group=group)
        assert_close(kernel(*arrays), reference_attention(*arrays, causal=True))
    q, k, v = arrays
    with pytest.raises(ArgumentError, match=r"top_left.*bottom_right"):
        kernel(q[:, :, 1:], k, v)
    with pytest.raises(ArgumentError, match="multiple"):
        kernel(q[:, 1:], k, v)


@pytest.mark.full
def test_head_counts_may_stay_dynamic_in_paged_and_packed_batches():
    paged, packed = (rowmax.compile(AttentionSpec(**DIMS, form=form)) for form in ("paged", "varlen"))
    for group, queries in ((3, 1), (5, 20)):
        (q, k, v), keys = qkv(2, 2, queries, 70, group=group), [70, 33]
        assert_close(paged(q, *to_pages(k, v, keys, 5), keys), reference_attention(q, k, v, kv_lengths=keys))
        rows = [queries, 1]
        result = packed(pack(q, rows), pack(k, keys), pack(v, keys), offsets(rows), offsets(keys))
        assert_close(result, varlen_reference(q, k, v, rows, keys))


@pytest.mark.parametrize(
    "static", [(2, 1, 9, 600), (1, 2, 1, 1), (2, 1, 3, 0), (2, 1, 0, 3), (0, 1, 3, 3)], ids=str
)
def test_static_sizes(static):
    fields = dict(zip(("batch", "kv_heads", "q_length", "kv_length"), static, strict=True))
    options = {"causal": "bottom_right", "return_lse": True}
    kernel = rowmax.compile(AttentionSpec(**DIMS, **fields, **options, group=2, mask="bool"))
    arrays = qkv(*static)
    for mask in (coin(static[2:]), coin((static[0], 1, 1, static[3]))):
        assert_close(kernel(*arrays, mask=mask), reference_attention(*arrays, mask=mask, **options))
    with pytest.raises(ArgumentError, match="shape"):
        kernel(*qkv(*static[:3], static[3] + 1), mask=np.array(True))


@pytest.mark.quick("neoverse")
@pytest.mark.parametrize(
    ("target", "instruction"),
    [("cpu:x86-64-v4", r"vfmadd\w+ps.*zmm"), ("cpu:neoverse-n1", r"fmla\s+v\d+\.4s")],
)
def test_cross_compiling(target, instruction):
    kernel = rowmax.compile(AttentionSpec(64, "float16", causal=True, group=1), target)
    assert len(re.findall(instruction, kernel.assembly())) > 64
