"""Shapes, integer arguments and value checks, with an executor that only records that it ran."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from unit.runtime.modules import tensor

from rowmax_runtime import ArgumentError, ArgumentTypeError, LoadError
from rowmax_runtime.container import Contents
from rowmax_runtime.kernel import Kernel


def kernel(arguments, *checks):
    """Returns the arrays and sizes that the executor got."""
    signature = {"function": "main", "arguments": arguments, "results": [], "checks": checks}
    calls = []

    def executor(arrays, sizes):
        calls.append((arrays, sizes))
        return [array for array, argument in zip(arrays, arguments, strict=True) if argument.get("written")]

    inner = Kernel(Contents(memoryview(b""), {}, signature, {}), executor)

    def call(*values):
        inner(*values)
        return calls.pop()

    return call


def zeros(*shape):
    return np.zeros(shape, np.float32)


def integers(name, *shape):
    return tensor(name, list(shape), "int32")


ATTENTION = [
    tensor("q", ["batch", {"symbol": "kv_heads", "times": 4}, 8]),
    tensor("k", ["batch", "kv_heads", "keys"]),
    tensor("v", [{"symbol": "batch", "plus": 1}, None, "keys"]),
]


def test_symbols_are_bound_from_the_arguments():
    _, sizes = kernel(ATTENTION)(zeros(1, 8, 8), zeros(1, 2, 5), zeros(2, 3, 5))
    assert sizes == {"batch": 1, "kv_heads": 2, "keys": 5}


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(1, 8, 8), (1, 2, 5), (2, 3, 6)], "^k has 5 keys but v has 6; they must match$"),
        ([(1, 8, 8), (3, 2, 5), (2, 3, 5)], "^q has batch 1 but k has 3; they must match$"),
        ([(1, 6, 8), (1, 2, 5), (2, 3, 5)], "k has kv_heads = 2, so 6 should be 8"),
        ([(1, 8, 8), (1, 2, 5), (1, 3, 5)], "q has batch = 1, so 1 should be 2"),
        ([(1, 8, 7), (1, 2, 5), (2, 3, 5)], r"q has shape \(1, 8, 7\); it must be \[batch, 4\*kv_heads, 8\]"),
    ],
)
def test_a_mismatch_names_both_sides(shapes, message):
    with pytest.raises(ArgumentError, match=message):
        kernel(ATTENTION)(*(zeros(*shape) for shape in shapes))


@pytest.mark.parametrize("size", [0, 4])
def test_a_size_that_no_symbol_explains_is_refused(size):
    with pytest.raises(ArgumentError, match=rf"no n makes 2\*n\+1 equal {size}"):
        kernel([tensor("a", [{"symbol": "n", "times": 2, "plus": 1}])])(zeros(size))


@pytest.mark.parametrize(
    "value", [[1, 2], (1, 2), range(1, 3), *(np.array([1, 2], t) for t in ("u1", ">i4", "u8"))]
)
def test_an_index_argument_takes_any_integers(value):
    (array,), _ = kernel([integers("ids", "n")])(value)
    assert (array.dtype, array.tolist()) == (np.int32, [1, 2])


@pytest.mark.parametrize(
    ("value", "error", "message"),
    [
        ([2**31], ArgumentError, "ids holds 2147483648, which does not fit int32"),
        ([-1, 2**63], ArgumentError, "does not fit"),
        ([2**80], ArgumentError, "does not fit"),
        (np.arange(100) - 2**32, ArgumentError, "does not fit"),
        ([[1], [2, 3]], ArgumentError, "rectangular"),
        ([1.0], ArgumentTypeError, "needs integers"),
        ([True], ArgumentTypeError, "needs integers"),
        (["1"], ArgumentTypeError, "needs integers"),
        (zeros(1), ArgumentTypeError, "needs integers"),
    ],
)
def test_an_index_argument_is_never_wrapped_or_rounded(value, error, message):
    with pytest.raises(error, match=message):
        kernel([integers("ids", "n")])(value)


def test_lengths_must_leave_room():
    check = {"kind": "lengths", "of": "used", "capacity": ["slots", 2], "adding": "new"}
    call = kernel([integers("used", "batch"), tensor("cache", ["slots", "new"])], check)
    call([0, 7], zeros(5, 3))
    call([], zeros(5, 3))
    with pytest.raises(ArgumentError, match=r"used\[1\] is 8; adding 3 would pass the capacity of 10"):
        call([0, 8], zeros(5, 3))
    with pytest.raises(ArgumentError, match="adding 3"):
        call([2**31 - 1], zeros(5, 3))
    with pytest.raises(ArgumentError, match=r"used\[0\] is -1; it must be from 0 to the capacity, 10"):
        call([-1], zeros(5, 3))


PAGED = kernel(
    [
        integers("table", "batch", "width"),
        integers("used", "batch"),
        tensor("pool", ["pages", "size", "new"]),
    ],
    {
        "kind": "pages",
        "of": "table",
        "lengths": "used",
        "adding": "new",
        "page_size": "size",
        "pages": "pages",
    },
)


@given(
    rows=st.lists(
        st.tuples(st.lists(st.integers(-1, 4), min_size=3, max_size=3), st.integers(0, 7)), max_size=3
    ),
    size=st.integers(0, 3),
    new=st.integers(0, 2),
)
def test_exactly_the_page_ids_in_use_must_exist(rows, size, new):
    table = np.array([ids for ids, _ in rows], np.int32).reshape(-1, 3)
    used = [length for _, length in rows]
    valid = all(
        length + new <= 3 * size and all(0 <= ids[key // size] < 4 for key in range(length + new))
        for ids, length in rows
    )
    if valid:
        assert PAGED(table, used, zeros(4, size, new))[1]["pages"] == 4
    else:
        with pytest.raises(ArgumentError, match="table"):
            PAGED(table, used, zeros(4, size, new))


def test_the_wrong_page_id_is_named():
    with pytest.raises(ArgumentError, match=r"table\[1, 1\] is 9, but there are 4 pages"):
        PAGED([[0, -1], [1, 9]], [2, 3], zeros(4, 2, 0))


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([], "is empty"),
        ([1, 5], "starts at 1"),
        ([0, 4, 3, 5], r"starts\[2\] is 3, after 4"),
        ([0, 4], "ends at 4; it must end at the number of tokens, 5"),
    ],
)
def test_offsets_must_cover_the_tokens_in_order(offsets, message):
    check = {"kind": "offsets", "of": "starts", "total": "tokens"}
    call = kernel([integers("starts", None), tensor("x", ["tokens"])], check)
    call([0, 0, 2, 5, 5], zeros(5))
    with pytest.raises(ArgumentError, match=message):
        call(offsets, zeros(5))


@pytest.mark.parametrize("count", [2, 200])
@pytest.mark.parametrize("wrong", [-1, 5])
def test_indices_must_be_in_range(count, wrong):
    check = {"kind": "indices", "of": "ids", "limit": "rows"}
    call = kernel([integers("ids", None), tensor("x", ["rows"])], check)
    call([0] + [4] * count, zeros(5))
    with pytest.raises(ArgumentError, match=rf"ids\[{count}\] is {wrong}; it must be at least 0 and below 5"):
        call([4] * count + [wrong], zeros(5))


@pytest.mark.parametrize(
    ("queries", "keys", "same", "different"),
    [
        ("n", "m", ([0, 0], [0, 0]), ([0], [0, 0])),
        ("n", {"lengths": "b"}, ([0, 0], [2, 2, 2]), ([0, 0], [2, 2, 3])),
        ({"offsets": "a"}, {"offsets": "b"}, ([0, 2, 5], [0, 2, 5]), ([0, 2, 5], [0, 3, 5])),
    ],
)
def test_plain_causal_needs_equal_lengths(queries, keys, same, different):
    check = {"kind": "same_length", "queries": queries, "keys": keys}
    call = kernel([integers("a", "n"), integers("b", "m")], check)
    call(*same)
    with pytest.raises(ArgumentError, match=r'"top_left".*"bottom_right"'):
        call(*different)


def test_a_length_must_fit_its_packed_sequence():
    check = {"kind": "within", "of": "used", "offsets": "starts"}
    call = kernel([integers("used", "batch"), integers("starts", {"symbol": "batch", "plus": 1})], check)
    call([2, 0], [0, 2, 5])
    with pytest.raises(ArgumentError, match=r"used\[1\] is 4, but starts gives that sequence only 3 tokens"):
        call([2, 4], [0, 2, 5])


def test_a_broadcast_axis_is_one_or_covers_what_is_read():
    call = kernel(
        [tensor("mask", [{"symbol": s, "broadcast": True} for s in "ab"]), integers("used", None)],
        {"kind": "broadcasts", "of": "mask", "axis": 0, "exactly": 2},
        {"kind": "broadcasts", "of": "mask", "axis": 1, "at_least": {"lengths": "used"}},
    )
    for shape in (), (3,), (2, 1), (2, 9):
        assert call(zeros(*shape), [1, 3])[1] == dict(zip("ab", (1, 1, *shape)[-2:], strict=True))
    with pytest.raises(ArgumentError, match=r"mask has shape \(3, 3\); its axis -2 must have size 1 or 2"):
        call(zeros(3, 3), [1, 3])
    with pytest.raises(ArgumentError, match="its axis -1 must have size 1 or at least 3"):
        call(np.broadcast_to(zeros(), (2,)), [1, 3])


def test_written_arguments_may_interleave_but_not_overlap():
    call = kernel([tensor(name, [None, None], written=True) for name in "kv"])
    both = zeros(3, 2, 4)
    call(both[:, 0], both[:, 1])
    with pytest.raises(ArgumentError, match="k and v share memory"):
        call(both[:, 0], both[1:, 0])


@pytest.mark.parametrize("check", [{"kind": "future"}, {"kind": "indices", "of": "ids", "limit": "unbound"}])
def test_a_check_that_cannot_be_run_is_never_skipped(check):
    with pytest.raises(LoadError, match=r"future|unbound"):
        kernel([integers("ids", None)], check)
