"""Small hand-written modules that speak the runtime's two calling conventions."""

import functools

import numpy as np

from rowmax import toolchain
from rowmax.target import Target

# sum[i, j] = x[i, j] + bias[i or 0, j or 0]
DIRECT = """
stream.executable private @adder {
  stream.executable.export public @add workgroups(%rows: index) -> (index, index, index) {
    %one = arith.constant 1 : index
    stream.return %rows, %one, %one : index, index, index
  }
  builtin.module {
    func.func @add(%unused: !stream.binding, %address: i64, %columns: i64, %bias_rows: i64,
                   %bias_columns: i64) attributes {
        translation_info = #iree_codegen.translation_info<pipeline = #iree_codegen.no_pipeline>} {
      %zero = arith.constant 0 : i64
      %one = arith.constant 1 : i64
      %four = arith.constant 4 : i64
      %table = llvm.inttoptr %address : i64 to !llvm.ptr
      %id = stream.dispatch.workgroup.id[0] : index
      %row = arith.index_cast %id : index to i64
      WORDS
      %many_rows = arith.cmpi ne, %bias_rows, %one : i64
      %many_columns = arith.cmpi ne, %bias_columns, %one : i64
      %bias_row = arith.select %many_rows, %row, %zero : i64
      %bias_step = arith.select %many_columns, %four, %zero : i64
      %x_skip = arith.muli %row, %w1 : i64
      %x = arith.addi %w0, %x_skip : i64
      %bias_skip = arith.muli %bias_row, %w3 : i64
      %bias = arith.addi %w2, %bias_skip : i64
      %sum_skip = arith.muli %row, %w5 : i64
      %sum = arith.addi %w4, %sum_skip : i64
      scf.for %j = %zero to %columns step %one : i64 {
        %offset = arith.muli %j, %four : i64
        %bias_offset = arith.muli %j, %bias_step : i64
        %x_at = arith.addi %x, %offset : i64
        %bias_at = arith.addi %bias, %bias_offset : i64
        %sum_at = arith.addi %sum, %offset : i64
        %x_pointer = llvm.inttoptr %x_at : i64 to !llvm.ptr
        %bias_pointer = llvm.inttoptr %bias_at : i64 to !llvm.ptr
        %sum_pointer = llvm.inttoptr %sum_at : i64 to !llvm.ptr
        %a = llvm.load %x_pointer <alignment = 1> : !llvm.ptr -> f32
        %b = llvm.load %bias_pointer <alignment = 1> : !llvm.ptr -> f32
        %c = arith.addf %a, %b : f32
        llvm.store %c, %sum_pointer <alignment = 1> : f32, !llvm.ptr
      }
      return
    }
  }
}
util.func public @main(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %twice = arith.addf %x, %x : tensor<?x?xf32>
  util.return %twice : tensor<?x?xf32>
}
FUNCTIONS
"""
DIRECT_FUNCTION = """
util.func public @NAME(%x: !hal.buffer, %bias: !hal.buffer, %sum: !hal.buffer, %table: i64, %rows: i64,
    %columns: i64, %bias_rows: i64, %bias_columns: i64 EXTRA) -> !hal.buffer attributes {iree.abi.stub} {
  %grid = arith.index_cast %rows : i64 to index
  %before = hal.tensor.import consume %sum : !hal.buffer -> tensor<64xi8>
  %after = flow.dispatch @adder::@add[%grid](%before, %table, %columns, %bias_rows, %bias_columns)
      : (tensor<64xi8>, i64, i64, i64, i64) -> %before
  %result = hal.tensor.export %after : tensor<64xi8> -> !hal.buffer
  util.return %result : !hal.buffer
}
"""
DIRECT = DIRECT.replace(
    "WORDS",
    "\n".join(
        f"%p{i} = llvm.getelementptr %table[{i}] : (!llvm.ptr) -> !llvm.ptr, i64\n"
        f"%w{i} = llvm.load %p{i} : !llvm.ptr -> i64"
        for i in range(6)
    ),
).replace(
    "FUNCTIONS",
    DIRECT_FUNCTION.replace("NAME", "add").replace("EXTRA", "")
    + DIRECT_FUNCTION.replace("NAME", "add_into").replace("EXTRA", ", %sum_rows: i64, %sum_columns: i64"),
)

PLAIN = """
#all = affine_map<(i, j) -> (i, j)>
util.func public @add(%x: tensor<?x?xf32>, %bias: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %zero = arith.constant 0 : index
  %one = arith.constant 1 : index
  %unlucky = arith.constant 13013 : index
  %rows = tensor.dim %x, %zero : tensor<?x?xf32>
  %columns = tensor.dim %x, %one : tensor<?x?xf32>
  %lucky = arith.cmpi ne, %rows, %unlucky : index
  cf.assert %lucky, "x has 13013 rows; any other number works"
  %bias_rows = tensor.dim %bias, %zero : tensor<?x?xf32>
  %bias_columns = tensor.dim %bias, %one : tensor<?x?xf32>
  %empty = tensor.empty(%rows, %columns) : tensor<?x?xf32>
  %sum = linalg.generic {indexing_maps = [#all, #all], iterator_types = ["parallel", "parallel"]}
      ins(%x : tensor<?x?xf32>) outs(%empty : tensor<?x?xf32>) {
  ^bb0(%a: f32, %unused: f32):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %row = arith.remui %i, %bias_rows : index
    %column = arith.remui %j, %bias_columns : index
    %b = tensor.extract %bias[%row, %column] : tensor<?x?xf32>
    %c = arith.addf %a, %b : f32
    linalg.yield %c : f32
  } -> tensor<?x?xf32>
  util.return %sum : tensor<?x?xf32>
}
util.func public @add_into(%x: tensor<?x?xf32>, %bias: tensor<?x?xf32>, %old: tensor<?x?xf32>)
    -> tensor<?x?xf32> {
  %sum = util.call @add(%x, %bias) : (tensor<?x?xf32>, tensor<?x?xf32>) -> tensor<?x?xf32>
  util.return %sum : tensor<?x?xf32>
}
util.func public @echo(%a: tensor<?xbf16>, %b: tensor<?xi1>, %c: tensor<?xf8E4M3FN>, %d: tensor<i32>)
    -> (tensor<?xbf16>, tensor<?xbf16>, tensor<?xi1>, tensor<?xf8E4M3FN>, tensor<i32>, tensor<2xf32>) {
  %constant = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  util.return %a, %a, %b, %c, %d, %constant
      : tensor<?xbf16>, tensor<?xbf16>, tensor<?xi1>, tensor<?xf8E4M3FN>, tensor<i32>, tensor<2xf32>
}
"""


def tensor(name, shape, dtype="float32", **more):
    return {"name": name, "dtype": dtype, "shape": shape, **more}


MATRIX = ["rows", "columns"]
X = tensor("x", MATRIX)
BIAS = tensor("bias", [{"symbol": symbol, "broadcast": True} for symbol in MATRIX])
SIGNATURES = {
    "add": {"arguments": [X, BIAS], "results": [tensor("sum", MATRIX)], "work": MATRIX},
    "add_into": {"arguments": [X, BIAS, tensor("sum", MATRIX, written=True)], "results": [], "work": MATRIX},
    "echo": {
        "arguments": [
            tensor("a", ["n"], "bfloat16"),
            tensor("b", [None], "bool"),
            tensor("c", [None], "float8_e4m3fn"),
            tensor("d", [], "int32"),
        ],
        "results": [
            tensor("a", ["n"], "bfloat16"),
            tensor("again", ["n"], "bfloat16"),
            tensor("b", [None], "bool"),
            tensor("c", [None], "float8_e4m3fn"),
            tensor("d", [], "int32"),
            tensor("constant", [2]),
        ],
    },
}


@functools.cache
def saved(entry="direct", function="add", target="cpu"):
    """The bytes of a kernel whose bias is 100 by default."""
    signature = {"function": function, "direct": None, **SIGNATURES[function]}
    if entry == "direct":
        signature |= {"function": "main", "direct": function}
    defaults = {"bias": np.full((1, 1), 100, np.float32)} if function != "echo" else {}
    return toolchain.build(DIRECT if entry == "direct" else PLAIN, Target.parse(target), signature, defaults)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)
