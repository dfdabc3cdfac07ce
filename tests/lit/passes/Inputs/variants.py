import numpy as np

import rowmax

SLOPES = rowmax.table(np.array([0.5, 0.25], np.float32))
DOCUMENT = rowmax.table(np.array([0, 0, 1, 1], np.int16))


def alibi(score, b, h, q_idx, kv_idx):
    return score + SLOPES[h] * (kv_idx - q_idx)


def same_document(b, h, q_idx, kv_idx):
    return DOCUMENT[q_idx] == DOCUMENT[kv_idx]
