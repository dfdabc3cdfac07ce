"""Calls through the direct and the plain function, which must behave alike."""

import gc
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided
from numpy.testing import assert_array_equal
from unit.runtime.modules import normal, saved

import rowmax_runtime
from rowmax_runtime import ArgumentError, ArgumentTypeError
from rowmax_runtime.kernel import Kernel, read


@pytest.fixture(scope="module", params=["direct", "plain"])
def entry(request):
    return request.param


@pytest.fixture(scope="module")
def add(entry):
    return rowmax_runtime.load(saved(entry))


@pytest.fixture(scope="module")
def add_into(entry):
    return rowmax_runtime.load(saved(entry, "add_into"))


def unaligned(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


WRITABLE_VIEWS = {
    "contiguous": np.copy,
    "fortran": np.asfortranarray,
    "rows reversed": lambda a: a[::-1].copy()[::-1],
    "columns reversed": lambda a: a[:, ::-1].copy()[:, ::-1],
    "slice of a larger one": lambda a: np.pad(a, 3)[3:-3, 3:-3],
    "every other column": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "unaligned": unaligned,
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
}
VIEWS = WRITABLE_VIEWS | {
    "read-only": read_only,
    "one row broadcast": lambda a: np.broadcast_to(a[:1], a.shape),
    "one column broadcast": lambda a: np.broadcast_to(a[:, :1], a.shape),
}


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@settings(max_examples=200)
@given(
    rows=st.integers(0, 5),
    columns=st.integers(0, 9),
    views=st.tuples(st.sampled_from(sorted(VIEWS)), st.sampled_from(sorted(VIEWS))),
    out_view=st.none() | st.sampled_from(sorted(WRITABLE_VIEWS)),
)
def test_any_view_gives_the_result_of_a_copy(add, rows, columns, views, out_view):
    x, bias = (VIEWS[view](normal(rows, columns, seed=seed)) for seed, view in enumerate(views))
    before = x.copy()
    out = out_view and WRITABLE_VIEWS[out_view](np.zeros((rows, columns), np.float32))
    result = add(x, bias, out=out)
    assert out is None or result is out
    assert result.shape == (rows, columns)
    assert_array_equal(result, x + bias)
    assert_array_equal(x, before)


@pytest.mark.parametrize("shape", [(), (5,), (1,), (4, 1), (1, 5)])
def test_a_broadcast_argument_may_have_ones_and_a_lower_rank(add, shape):
    x, bias = normal(4, 5), normal(*shape, seed=1)
    assert_array_equal(add(x, bias), x + bias)


def test_a_large_call_runs_on_the_workers_and_is_aligned(add):
    x = normal(1000, 900)
    result = add(x, x[0])
    assert_array_equal(result, x + x[0])
    assert result.ctypes.data % 64 == 0
    assert result.flags.c_contiguous and result.flags.writeable


def test_the_direct_function_copies_no_view():
    add = rowmax_runtime.load(saved("direct"))
    cache, out = normal(600, 1001), np.empty((500, 1000), np.float32)
    bias = np.broadcast_to(normal(500, 1), out.shape)
    assert peak_bytes(lambda: add(cache[:500, 1:], bias, out=out)) < 50_000
    assert_array_equal(out, cache[:500, 1:] + bias)


def test_the_plain_function_copies_neither_aligned_arrays_nor_broadcasts():
    add = rowmax_runtime.load(saved("plain"))
    x = add(normal(500, 1000))
    x.flags.writeable = False
    bias = np.broadcast_to(normal(500, 1), x.shape)
    assert peak_bytes(lambda: add(x, bias)) < 50_000


def test_arguments_go_by_position_name_or_default(add):
    x, bias = normal(2, 3), normal(3)
    assert_array_equal(add(bias=bias, x=x), x + bias)
    assert_array_equal(add(x), x + np.float32(100))
    assert_array_equal(add(x, 0.5), x + np.float32(0.5))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda k, x: k(), ArgumentTypeError, "x is missing; the kernel takes x, bias"),
        (lambda k, x: k(x, x, x), ArgumentTypeError, "takes 2 arguments"),
        (lambda k, x: k(x, x=x), ArgumentTypeError, "x was given twice"),
        (lambda k, x: k(x, self=x), ArgumentTypeError, "no argument 'self'"),
        (lambda k, x: k(None, x), ArgumentTypeError, "x is None"),
        (lambda k, x: k(x.tolist()), ArgumentTypeError, "x is a list"),
        (lambda k, x: k(x.astype("f8")), ArgumentTypeError, "x has dtype float64; this kernel needs float32"),
        (lambda k, x: k(x.view("i4")), ArgumentTypeError, "x has dtype int32"),
        (lambda k, x: k(np.ma.array(x)), ArgumentTypeError, "masked array"),
        (lambda k, x: k(x[0]), ArgumentError, r"x has shape \(5,\); it must have 2 axes"),
        (lambda k, x: k(x, x[None]), ArgumentError, "at most 2 axes"),
        (lambda k, x: k(x, x[:3]), ArgumentError, "x has 4 rows but bias has 3; they must match, or"),
        (lambda k, x: k(x, np.broadcast_to(x[0], (7, 5))), ArgumentError, "bias has 7"),
        (lambda k, x: k(np.broadcast_to(x[0], (2**29 + 1, 5))), ArgumentError, "no axis may exceed"),
        (lambda k, x: k(x, out=x[:2].copy()), ArgumentError, r"out has shape \(2, 5\)"),
        (lambda k, x: k(x, out=x.ravel().copy()), ArgumentError, r"out has shape \(20,\)"),
        (lambda k, x: k(x, out=x.astype("f2")), ArgumentTypeError, "out has dtype float16"),
        (lambda k, x: k(x, out=read_only(x)), ArgumentError, "out is read-only"),
        (lambda k, x: k(x, out=as_strided(x.copy(), strides=(8, 4))), ArgumentError, "share memory"),
        (lambda k, x: k(x, out=[0.0]), ArgumentTypeError, "out is a list"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_kernel_usable(add, call, error, message):
    x = normal(4, 5)
    add(x, out=x.copy())
    with pytest.raises(error, match=message):
        call(add, x)
    assert_array_equal(add(x, x), x + x)


def test_out_may_overlap_an_input(add):
    x = normal(6, 5)
    expected = x[:5] + x[0]
    add(x[:5], x[0], out=x[1:])
    assert_array_equal(x[1:], expected)


@pytest.mark.parametrize("view", WRITABLE_VIEWS)
def test_a_written_argument_is_updated_in_place(add_into, view):
    x, total = normal(4, 5), WRITABLE_VIEWS[view](np.zeros((4, 5), np.float32))
    assert add_into(x, x[0], total) is None
    assert_array_equal(total, x + x[0])


def test_an_input_may_overlap_a_written_argument(add_into):
    x = normal(6, 5)
    expected = x[:5] + x[1]
    add_into(x[:5], x[1], x[1:])
    assert_array_equal(x[1:], expected)


def test_a_written_argument_must_be_writable(add_into):
    x = normal(4, 5)
    with pytest.raises(ArgumentError, match="sum is read-only"):
        add_into(x, x, read_only(x))
    with pytest.raises(ArgumentTypeError, match="no result"):
        add_into(x, x, x.copy(), out=x.copy())


def test_a_failed_assertion_in_the_module_is_an_argument_error():
    add = rowmax_runtime.load(saved("plain"))
    with pytest.raises(ArgumentError) as caught:
        add(normal(13013, 1))
    assert str(caught.value) == "x has 13013 rows; any other number works"
    assert_array_equal(add(np.zeros((1, 1), np.float32)), [[100]])


@pytest.mark.parametrize("count", [3, 20_000])
def test_results_are_the_callers_own_and_outlive_the_kernel(count):
    echo = rowmax_runtime.load(saved("plain", "echo"))
    a = rowmax_runtime.memory.packed(np.ones(count, ml_dtypes.bfloat16))
    rest = np.array([True, False]), np.array([0.5, 448]).astype(ml_dtypes.float8_e4m3fn), 7
    for result in echo(a, *rest):
        result[...] = 0
    results = echo(a, *rest)
    results[0][...] = 9
    del echo
    gc.collect()
    expected = [[9] * count, [1] * count, [True, False], [0.5, 448], 7, [1, 2]]
    assert [result.tolist() for result in results] == expected
    assert a.tolist() == [1] * count


def test_a_growing_shape_keeps_a_bounded_number_of_plans():
    add, x = rowmax_runtime.load(saved("direct")), normal(1, 1500)
    for length in range(1500):
        assert_array_equal(add(x[:, :length], x[0, :length]), 2 * x[:, :length])
    assert len(add._entry._plans) <= 512


def test_another_executor_gets_checked_and_compact_arrays():
    seen = []

    def executor(arrays, sizes):
        seen.append(([array.shape for array in arrays], sizes))
        return [arrays[0] - arrays[1]]

    kernel, x = Kernel(read(saved("plain")), executor), normal(5, 4).T
    assert_array_equal(kernel(x, np.broadcast_to(x[0], x.shape)), x - x[0])
    with pytest.raises(ArgumentError, match="rows"):
        kernel(x, x[:2])
    assert seen == [([(4, 5), (1, 5)], {"rows": 4, "columns": 5})]
