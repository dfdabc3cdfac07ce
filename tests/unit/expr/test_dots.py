"""Which sums in a mod are the dot product of a query's row and a key's."""

import numpy as np
import pytest

from rowmax import table
from rowmax.api.mods import trace_mods
from rowmax.descriptions.variant import KV_IDX, Q_IDX
from rowmax.expr.dots import find_dot
from rowmax.expr.nodes import substitute
from rowmax.expr.variables import KEY, ROW

A, B = (table(np.ones((5, 20), np.float32)) for _ in range(2))
WIDE, WHOLE = (table(np.ones((5, 20), dtype)) for dtype in (np.float64, np.int32))


def found(function):
    score = trace_mods(lambda s, b, h, i, j: s + function(i, j), None).mods.score
    dot = find_dot(substitute(score, {Q_IDX: ROW, KV_IDX: KEY}))
    return dot and (dot.start(ROW).args[-1].value, dot.start(KEY).args[-1].value, dot.length)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda i, j: np.dot(A[i], B[j]), (0, 0, 20)),
        (lambda i, j: B[j] @ A[i], (0, 0, 20)),
        (lambda i, j: (A[i] * A[j % 3]).sum(), (0, 0, 20)),
        (lambda i, j: np.einsum("d,d", A[i, 3:12], B[j, 10:19]), (3, 10, 9)),
        (lambda i, j: A[i, :9] @ B[j, :9] + B[i, :11] @ A[j, :11], (0, 0, 11)),
        (lambda i, j: A[i, :8] @ B[j, :8] + A[i, :8] @ B[j, :8], (0, 0, 8)),
        (lambda i, j: A[i, :7] @ B[j, :7], None),
        (lambda i, j: A[i] @ B[j, ::-1], None),
        (lambda i, j: A[i, ::2] @ B[j, ::2], None),
        (lambda i, j: A[i] @ B[i], None),
        (lambda i, j: A[i] @ B[abs(i - j)], None),
        (lambda i, j: A[i] @ WIDE[j], None),
        (lambda i, j: A[i] @ WHOLE[j], None),
    ],
)
def test_the_first_columns_and_the_length(function, expected):
    assert found(function) == expected
