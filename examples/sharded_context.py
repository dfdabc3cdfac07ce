"""Decode over a context that two processes hold between them."""

import tempfile

import torch
from torch import distributed as dist

from rowmax.torch import sharded_attention

LENGTHS = [700, 300]


def member(rank, folder):
    store = dist.FileStore(f"{folder}/store", len(LENGTHS))
    dist.init_process_group("gloo", store=store, rank=rank, world_size=len(LENGTHS))
    torch.manual_seed(0)  # Every rank needs the same query.
    q, (k, v) = torch.randn(1, 4, 1, 8), torch.randn(2, 1, 2, sum(LENGTHS), 8)
    my_k, my_v = k.split(LENGTHS, dim=2)[rank], v.split(LENGTHS, dim=2)[rank]

    out = sharded_attention(q, my_k, my_v, causal="bottom_right")

    torch.testing.assert_close(
        out, torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    )
    print(f"rank {rank} holds {my_k.shape[2]} keys and has the whole result")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(member, (folder,), nprocs=len(LENGTHS))
