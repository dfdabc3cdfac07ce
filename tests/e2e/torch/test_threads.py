import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as theirs

from rowmax.api.tensors import threads
from rowmax.torch import scaled_dot_product_attention as ours
from rowmax_runtime.direct import DirectEntry
from rowmax_runtime.team import Team

needs_team = pytest.mark.skipif(
    threads._parallel is None, reason="torch's OpenMP threads cannot be joined here"
)
SHAPES = [(3, 300, 300), (1, 1, 20000), (1, 40, 9000)]  # Prefill, and decode and prefill with split keys.


@pytest.fixture(autouse=True)
def restore_threads():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], DirectEntry.launch
    monkeypatch.setattr(DirectEntry, "launch", lambda *given: seen.append(given[2]) or launch(*given))
    return seen


def qkv(heads, queries, keys):
    return [torch.randn(1, heads, length, 8) for length in (queries, keys, keys)]


@needs_team
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [1.0, 1e-39], ids=["normal", "denormal"])
def test_torchs_thread_count_is_followed_and_changes_no_bit(shape, size, launches):
    q, k, v = qkv(*shape)
    v, results = v * size, []
    for count in (1, 2, 3):
        torch.set_num_threads(count)
        results.append(ours(q, k, v))
    assert launches == [1, Team(threads._parallel, 2), Team(threads._parallel, 3)]
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0], theirs(q, k, v))
    assert (torch.full((1 << 18,), 1e-39) * 2 != 0).all()  # torch's threads have their denormals back.


@needs_team
def test_no_thread_is_started():
    torch.set_num_threads(2)
    inputs = qkv(*SHAPES[0])
    theirs(*inputs)
    ours(*qkv(1, 1, 1))
    before = set(os.listdir("/proc/self/task"))
    ours(*inputs)
    assert set(os.listdir("/proc/self/task")) <= before


def test_without_openmp_irees_workers_run_it(launches, monkeypatch):
    inputs = qkv(3, 600, 600)
    expected = ours(*inputs)
    monkeypatch.setattr(threads, "_parallel", None)
    torch.set_num_threads(3)
    assert torch.equal(ours(*inputs), expected)
    assert launches[-1] == 3


def test_python_threads_may_call_at_once():
    torch.set_num_threads(2)
    cases = [qkv(*SHAPES[number % 3]) for number in range(9)]
    with ThreadPoolExecutor(3) as pool:
        torch.testing.assert_close(list(pool.map(lambda x: ours(*x), cases)), [theirs(*x) for x in cases])
