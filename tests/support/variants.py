"""A variant with every option, in which each one changes the result and no two commute."""

import numpy as np

import rowmax
from support.arrays import coin, normal


def everything(batch, heads, queries, keys):
    slopes = rowmax.table(np.linspace(0.5, 1.5, max(heads, 1), dtype=np.float32))

    def score_mod(score, b, h, q_idx, kv_idx):
        return score * slopes[h] + ((q_idx - kv_idx) // 3 % 5 + b) * 0.25

    def mask_mod(b, h, q_idx, kv_idx):
        return (q_idx - kv_idx + h + b) % 7 != 3

    mask = np.where(coin((batch, heads, queries, keys), 0.9), normal((queries, keys), seed=4), -np.inf)
    return {
        "scale": -0.3,
        "softcap": 2.0,
        "score_mod": score_mod,
        "mask": mask,
        "causal": "bottom_right",
        "window": (900, None),
        "mask_mod": mask_mod,
        "sinks": normal(heads, seed=5),
        "return_lse": True,
    }


def filled(batch, keys):
    """Lengths of a cache that is not quite full."""
    return [max(keys - 3 - 41 * b, 0) for b in range(batch)]
