"""Each test starts its own gloo processes on loopback; they run this file."""

import datetime
import itertools
import os
import subprocess
import sys

import pytest
import torch
from torch import distributed as dist

from rowmax import RowmaxError
from rowmax.testing import reference_attention
from rowmax.torch import sharded_attention

SPLITS = {
    2: [(20, 20), (37, 3), (0, 40), (40, 0), (0, 0)],
    3: [(13, 14, 13), (1, 0, 39), (0, 38, 2), (0, 0, 0)],
}
SECONDS = 600


def compare(lengths, queries, group=None, **options):
    rank, keys = dist.get_rank(group), sum(lengths)
    mine = slice(sum(lengths[:rank]), sum(lengths[: rank + 1]))
    q, (k, v) = torch.randn(2, 4, queries, 8), torch.randn(2, 2, 2, keys, 8)
    arrays = {name: x.numpy() if torch.is_tensor(x) else x for name, x in options.items()}
    expected = reference_attention(q.numpy(), k.numpy(), v.numpy(), return_lse=True, **arrays)
    if "mask" in options:
        options["mask"] = options["mask"][..., mine]
    actual = sharded_attention(q, k[:, :, mine], v[:, :, mine], group=group, return_lse=True, **options)
    torch.testing.assert_close(actual, [torch.from_numpy(x).float() for x in expected], rtol=2e-5, atol=2e-5)


def member(rank, world, store, everything):
    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group(
        "gloo", store=dist.FileStore(store, world), rank=rank, world_size=world, timeout=timeout
    )
    torch.manual_seed(0)
    for lengths, queries in itertools.product(SPLITS[world], (1, 9, 45)):
        for causal in (False, "top_left", "bottom_right"):
            compare(lengths, queries, causal=causal)
    compare(SPLITS[world][0], 40, causal=True)
    if everything:
        for lengths in SPLITS[world][:3]:
            compare(lengths, 9, causal="bottom_right", window=(12, None), softcap=2.0, sinks=torch.randn(4))
            compare(lengths, 30, window=(3, 4), scale=0.1, mask=torch.randn(30, 40))

    q, k = torch.zeros(1, 4, 3, 8), torch.zeros(1, 2, 5, 8)
    with pytest.raises(RowmaxError, match="float64" if rank == 1 else "failed on rank 1"):
        sharded_attention(q, k.double() if rank == 1 else k, k)
    with pytest.raises(RowmaxError, match="must match" if rank == 0 else "failed on rank 0"):
        sharded_attention(q, k, k[:, :, :4] if rank == 0 else k)
    with pytest.raises(RowmaxError, match="ranks differ"):
        sharded_attention(q, k, k, scale=1.0 + rank)
    with pytest.raises(RowmaxError, match="ambiguous"):
        sharded_attention(q, k, k, causal=True)

    last_two = dist.new_group([world - 2, world - 1])
    if rank >= world - 2:
        compare((7, 33), 9, last_two, causal="bottom_right")
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("world", "everything"), [(2, False), (3, False), pytest.param(3, True, marks=pytest.mark.full)]
)
def test_matches_one_process(world, everything, tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    members = [
        subprocess.Popen(
            [sys.executable, __file__, str(rank), str(world), str(tmp_path / "store"), str(int(everything))],
            env=environment,
        )
        for rank in range(world)
    ]
    try:
        assert [process.wait(SECONDS) for process in members] == [0] * world
    finally:
        for process in members:
            process.kill()


def test_needs_a_process_group():
    with pytest.raises(RowmaxError, match="init_process_group"):
        sharded_attention(*torch.zeros(3, 1, 1, 1, 8))


if __name__ == "__main__":
    member(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
