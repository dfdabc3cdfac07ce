"""The ready-made mods on the last queries of a sequence, and what they refuse by name."""

import numpy as np
import pytest

import rowmax
from rowmax import mods
from rowmax.testing import reference_attention


def test_prefix_lm_decodes_as_it_prefills():
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 2, 12, 8), np.float32)
    whole = reference_attention(q, k, v, mask_mod=mods.prefix_lm([3, 9]))
    some = np.stack([q[0, :, 10:12], q[1, :, 8:10]])
    out = rowmax.attention(some, k, v, mask_mod=mods.prefix_lm([3, 9], q_offset=[10, 8]))
    np.testing.assert_allclose(out, [whole[0, :, 10:12], whole[1, :, 8:10]], atol=2e-5, rtol=2e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: mods.alibi(True), r"slopes has shape \(\)"),
        (lambda: mods.prefix_lm(None), "length: a table holds object"),
        (lambda: mods.document_mask([[0], [0, 1]]), "ids: "),
    ],
)
def test_refusals_name_the_argument(make, message):
    with pytest.raises(rowmax.RowmaxError, match=message):
        make()
