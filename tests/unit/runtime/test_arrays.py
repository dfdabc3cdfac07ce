import re
import types
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from unit.runtime.modules import normal, saved

import rowmax_runtime
from rowmax_runtime import ArgumentError, ArgumentTypeError
from rowmax_runtime.arrays import as_numpy, describe, like, new_tensor

DTYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "int8", "int64", "bool"]


class Bare:
    """Has DLPack and nothing else."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()


class Legacy(Bare):
    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)


class Standard(Bare):
    def __array_namespace__(self):
        return types.SimpleNamespace(from_dlpack=lambda offer: Standard(torch.from_dlpack(offer)))


def sample(dtype):
    return torch.arange(12.0).reshape(3, 4).to(getattr(torch, dtype))[1:].T


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", [lambda tensor: tensor, Bare, Legacy])
def test_a_tensor_is_viewed_without_a_copy(kind, dtype):
    tensor = sample(dtype)
    array = as_numpy(kind(tensor), "q")
    assert (array.dtype.name, array.ctypes.data) == (dtype, tensor.data_ptr())
    assert array.astype(np.float32).tolist() == tensor.float().tolist()
    assert describe(kind(tensor), "q") == describe(array, "q") == (dtype, (4, 2))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_result_takes_the_kind_of_its_model_without_a_copy(dtype):
    array = np.arange(3).astype(dtype)
    for tensor in like(array, torch.zeros(1)), like(array, Standard(None)).tensor:
        assert (tensor.dtype, tensor.data_ptr()) == (getattr(torch, dtype), array.ctypes.data)
    assert like(array, Bare(None)) is array


def test_a_view_keeps_its_tensor_alive():
    array = as_numpy(Bare(torch.full((100_000,), 3, dtype=torch.bfloat16)), "q")
    torch.zeros(100_000, dtype=torch.bfloat16)
    assert (array == ml_dtypes.bfloat16(3)).all()


def test_a_gradient_is_never_silently_lost():
    weights = torch.ones(2, requires_grad=True)
    with pytest.raises(ArgumentError, match=r"q requires grad.*q\.detach\(\)"):
        as_numpy(weights, "q")
    with torch.no_grad():
        assert as_numpy(weights, "q").tolist() == [1, 1]


def test_a_lazily_negated_tensor_has_its_true_values():
    assert as_numpy(torch.tensor([1 + 2j]).conj().imag, "q").tolist() == [-2]


@pytest.mark.parametrize("make", [lambda: torch.ones(2, device="meta"), lambda: torch.ones(2).to_sparse()])
def test_a_tensor_without_dense_memory_is_refused(make):
    with pytest.raises(ArgumentTypeError, match="q must be a dense tensor"):
        as_numpy(make(), "q")


@pytest.mark.parametrize("entry", ["direct", "plain"])
def test_results_have_the_kind_of_the_first_argument(entry):
    add, x = rowmax_runtime.load(saved(entry)), normal(3, 4)
    tensor = torch.from_numpy(x)
    assert torch.equal(add(tensor.T, x.T), 2 * tensor.T)
    assert add(tensor[:0]).shape == (0, 4)
    assert torch.equal(add(Standard(tensor), x).tensor, 2 * tensor)
    assert type(add(x, tensor)) is np.ndarray
    out = torch.empty(3, 4)
    assert add(x, x, out=out) is out
    assert_array_equal(out.numpy(), 2 * x)


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="no huge pages")
def test_a_large_tensor_asks_for_huge_pages_and_stays_resizable():
    tensor = new_tensor((9, 1 << 20), np.dtype(np.float32)).fill_(2)
    maps = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    middle = tensor[4].data_ptr()
    (flags,) = (flags for start, end, flags in maps if int(start, 16) <= middle < int(end, 16))
    assert "hg" in flags.split()
    assert tensor.resize_(10, 1 << 20)[:9].eq(2).all()
