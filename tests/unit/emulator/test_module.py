"""Whole functions: the host program around the kernels."""

import numpy as np
import pytest

from rowmax.errors import ArgumentError
from rowmax.testing.emulator import MemoryAccessError, Module, RaceError, run_module

TARGETS = ["cuda:sm_80", "rocm:gfx942"]

STOCK = """
func.func @main(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>) -> (tensor<?x?xf32>, tensor<?x?xf32>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %m = tensor.dim %a, %c0 : tensor<?x?xf32>
  %n = tensor.dim %b, %c1 : tensor<?x?xf32>
  %zero = arith.constant 0.0 : f32
  %empty = tensor.empty(%m, %n) : tensor<?x?xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<?x?xf32>) -> tensor<?x?xf32>
  %ab = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x?xf32>)
      outs(%zeros : tensor<?x?xf32>) -> tensor<?x?xf32>
  %p = linalg.softmax dimension(1) ins(%ab : tensor<?x?xf32>)
      outs(%empty : tensor<?x?xf32>) -> tensor<?x?xf32>
  %both = tensor.concat dim(0) %p, %zeros : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  return %both, %a : tensor<?x?xf32>, tensor<?x?xf32>
}"""

# Reverses each block of 64 through shared memory, reaching its input by address as our kernels do.
HAND_LOWERED = """
stream.executable private @ex {
  stream.executable.export public @flip workgroups(%n: index) -> (index, index, index) {
    %one = arith.constant 1 : index
    %width = arith.constant 64 : index
    %blocks = arith.ceildivui %n, %width : index
    stream.return %one, %blocks, %one : index, index, index
  }
  builtin.module {
    func.func @flip(%in: !stream.binding, %n: index, %out: !stream.binding) attributes {
        translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline
        workgroup_size = [64, 1, 1] subgroup_size = LANES>} {
      %zero = arith.constant 0 : index
      %four = arith.constant 4 : index
      %last = arith.constant 63 : index
      %width = arith.constant 64 : index
      %x = stream.binding.subspan %in[%zero] : !stream.binding -> memref<?xf32>{%n}
      %y = stream.binding.subspan %out[%zero] : !stream.binding -> memref<?xf32>{%n}
      %thread = gpu.thread_id x
      %block = stream.dispatch.workgroup.id[1] : index
      %first = arith.muli %block, %width : index
      %i = arith.addi %first, %thread : index
      %base = memref.extract_aligned_pointer_as_index %x : memref<?xf32> -> index
      %offset = arith.muli %i, %four : index
      %address = arith.addi %base, %offset : index
      %bits = arith.index_cast %address : index to i64
      %pointer = llvm.inttoptr %bits : i64 to !llvm.ptr<1>
      %value = llvm.load %pointer : !llvm.ptr<1> -> f32
      %twice = arith.addf %value, %value : f32
      %tile = memref.alloc() : memref<64xf32, #gpu.address_space<workgroup>>
      memref.store %twice, %tile[%thread] : memref<64xf32, #gpu.address_space<workgroup>>
      gpu.barrier
      %mirror = arith.subi %last, %thread : index
      %flipped = memref.load %tile[%mirror] : memref<64xf32, #gpu.address_space<workgroup>>
      memref.store %flipped, %y[%i] : memref<?xf32>
      return
    }
  }
}
func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %zero = arith.constant 0 : index
  %n = tensor.dim %x, %zero : tensor<?xf32>
  %a = flow.dispatch @ex::@flip[%n](%x, %n) : (tensor<?xf32>{%n}, index) -> tensor<?xf32>{%n}
  %b = flow.dispatch @ex::@flip[%n](%a, %n) : (tensor<?xf32>{%n}, index) -> tensor<?xf32>{%n}
  %c = flow.dispatch @ex::@flip[%n](%b, %n) : (tensor<?xf32>{%n}, index) -> tensor<?xf32>{%n}
  return %c : tensor<?xf32>
}"""

CONSTANTS_AND_SCALARS = """
func.func @main(%a: tensor<4xf32>, %out: tensor<4xf32> {iree.abi.output = 0 : index}, %n: i32)
    -> (tensor<4xf32>, f32) {
  %table = arith.constant dense<[1.0, 2.0, 3.0, 0xFF800000]> : tensor<4xf32>
  %kept = util.optimization_barrier %table : tensor<4xf32>
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %count = arith.index_cast %n : i32 to index
  %sum = scf.for %i = %c0 to %count step %c1 iter_args(%sofar = %a) -> tensor<4xf32> {
    %more = arith.addf %sofar, %kept : tensor<4xf32>
    scf.yield %more : tensor<4xf32>
  }
  %picked = tensor.extract %sum[%count] : tensor<4xf32>
  return %sum, %picked : tensor<4xf32>, f32
}"""


@pytest.fixture(scope="module", params=TARGETS)
def flip(request):
    return Module.compile(
        HAND_LOWERED.replace("LANES", "32" if "cuda" in request.param else "64"), request.param
    )


@pytest.mark.parametrize("target", TARGETS)
def test_dynamic_shapes_transients_and_fills(target):
    random = np.random.default_rng(0)
    a, b = random.standard_normal((5, 37), np.float32), random.standard_normal((37, 7), np.float32)
    both, same = run_module(STOCK, target, [a, b])
    weights = np.exp(a.astype(np.float64) @ b)
    np.testing.assert_allclose(both[:5], weights / weights.sum(1, keepdims=True), atol=1e-5)
    np.testing.assert_array_equal(both[5:], np.zeros((5, 7)))
    np.testing.assert_array_equal(same, a)


@pytest.mark.parametrize("size", [0, 64, 192])
def test_hand_lowered_kernels_in_a_row(flip, size):
    x = np.arange(2 * size, dtype=np.float32)[::2]
    np.testing.assert_array_equal(flip.run([x])[0], 8 * x.reshape(-1, 64)[:, ::-1].ravel())


def test_a_read_by_address_is_checked(flip):
    with pytest.raises(MemoryAccessError, match=r"read 4 bytes out of bounds, from offset 260 of binding 0"):
        flip.run([np.zeros(65, np.float32)])


def test_constants_scalars_loops_and_output_arguments():
    a, out = np.arange(4, dtype=np.float32), np.zeros(4, np.float32)
    total, picked = Module.compile(CONSTANTS_AND_SCALARS, "cuda:sm_80").run([a, out, 2], write_back=True)
    assert total.tolist() == out.tolist() == [2, 5, 8, -np.inf]
    assert picked == 8
    assert a.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "inputs has 0 values; main takes 1"),
        ([np.zeros(64)], {}, r"input0 is float64\[64\]; the function takes float32\[64\]"),
        ([np.float32(0)], {}, "more axes"),
        ([], {"function": "other"}, "the module has main"),
        ([np.zeros(64, np.float32)], {"orders": ["sideways"]}, "forward, reverse, shuffled"),
    ],
)
def test_bad_calls(flip, inputs, options, message):
    with pytest.raises(ArgumentError, match=message):
        flip.run(inputs, **options)


def test_a_cpu_target_is_refused():
    with pytest.raises(ArgumentError, match="runs GPU targets"):
        Module.compile(STOCK, "cpu")


# Each replaces the store to shared memory. The intrinsics then have the names that IREE's LLVM gives them.
STAGE = "memref.store %twice, %tile[%thread] : memref<64xf32, #gpu.address_space<workgroup>>"
THROUGH_NVVM = """
      %start = memref.extract_aligned_pointer_as_index %tile
          : memref<64xf32, #gpu.address_space<workgroup>> -> index
      %step = arith.muli %thread, %four : index
      %place = arith.addi %start, %step : index
      %narrow = arith.index_cast %place : index to i32
      %slot = llvm.inttoptr %narrow : i32 to !llvm.ptr<3>
      %bytes = arith.constant 4 : i32
      nvvm.cp.async.shared.global %slot, %pointer, 4, cache = ca, %bytes : !llvm.ptr<3>, !llvm.ptr<1>, i32
      nvvm.cp.async.commit.group
      nvvm.cp.async.wait.group 0"""
THROUGH_SHUFFLE = f"""
      %distance = arith.constant 17 : i32
      %lanes = arith.constant LANES : i32
      %theirs, %valid = gpu.shuffle xor %value, %distance, %lanes : f32
      {STAGE.replace("%twice", "%theirs")}"""


def test_cp_async_needs_its_wait():
    mlir = HAND_LOWERED.replace(STAGE, THROUGH_NVVM).replace("LANES", "32")
    x = np.arange(64, dtype=np.float32)
    np.testing.assert_array_equal(run_module(mlir, "cuda:sm_80", [x])[0], x[::-1])
    with pytest.raises(RaceError, match="forward and shuffled"):
        run_module(mlir.replace("wait.group 0", "wait.group 1"), "cuda:sm_80", [x])


@pytest.mark.parametrize("target", ["cuda:sm_120", "rocm:gfx90a", "rocm:gfx950", "rocm:gfx1100"])
def test_the_gpu_dialects_shuffle(target):
    mlir = HAND_LOWERED.replace(STAGE, THROUGH_SHUFFLE).replace("LANES", "64" if "gfx9" in target else "32")
    x = np.arange(64, dtype=np.float32)
    np.testing.assert_array_equal(run_module(mlir, target, [x])[0], np.arange(64) ^ 63 ^ 17)
