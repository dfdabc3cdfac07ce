import pytest
from support.executors import ARM, EMULATED, SCHEDULES, Executor, executor, full


@pytest.fixture(
    params=[
        "cpu",
        EMULATED[0],
        "gpu",
        *full(*EMULATED[1:], "cuda:sm_90", "cpu:x86-64-v2", "cpu:x86-64-v3", *SCHEDULES, ARM[1]),
    ]
)
def on(request):
    """Every target in turn."""
    return executor(request.param)


@pytest.fixture
def cpu():
    return Executor()


@pytest.fixture(
    params=[(2, 1, 70, 150), (2, 2, 1, 150), (1, 1, 1, 1100), (1, 1, 9, 1100)],
    ids=["prefill", "decode", "split-decode", "split-prefill"],
)
def sizes(request):
    """Batch, key heads, queries and keys, for each path through a kernel."""
    return request.param
