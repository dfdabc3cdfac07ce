// RUN: rowmax-opt --split-input-file --rowmax-fuse-gemm-gemm %s 2> %t | FileCheck %s
// RUN: FileCheck --check-prefix=WHY %s < %t
// tests/e2e/gemm/test_fusion.py runs these functions.

// The other operand of the elementwise op needs whole rows of the first product.
// CHECK-LABEL: func.func @elementwise_depends(
// CHECK-NOT: scf.execute_region
// WHY: remark: 'linalg.matmul' is not fused with the product before it: a second operand of linalg.map depends on the first product
func.func @elementwise_depends(
    %a: tensor<21x10xf32>,
    %b: tensor<10x130xf32>,
    %c: tensor<130x9xf32>) -> (tensor<21x9xf32>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<21x130xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<21x130xf32>) -> tensor<21x130xf32>
  %p = linalg.matmul ins(%a, %b : tensor<21x10xf32>, tensor<10x130xf32>)
      outs(%p0 : tensor<21x130xf32>) -> tensor<21x130xf32>
  %sums0_empty = tensor.empty() : tensor<21xf32>
  %sums0 = linalg.fill ins(%zero : f32) outs(%sums0_empty : tensor<21xf32>) -> tensor<21xf32>
  %sums = linalg.reduce { arith.addf } ins(%p : tensor<21x130xf32>) outs(%sums0 : tensor<21xf32>) dimensions = [1]
  %spread = linalg.broadcast ins(%sums : tensor<21xf32>) outs(%p0_empty : tensor<21x130xf32>) dimensions = [1]
  %h = linalg.map { arith.subf } ins(%p, %spread : tensor<21x130xf32>, tensor<21x130xf32>) outs(%p0_empty : tensor<21x130xf32>)
  %o0_empty = tensor.empty() : tensor<21x9xf32>
  %o0 = linalg.fill ins(%zero : f32) outs(%o0_empty : tensor<21x9xf32>) -> tensor<21x9xf32>
  %o = linalg.matmul ins(%h, %c : tensor<21x130xf32>, tensor<130x9xf32>)
      outs(%o0 : tensor<21x9xf32>) -> tensor<21x9xf32>
  return %o : tensor<21x9xf32>
}

// -----

// Both operands of the second product come from the first.
// CHECK-LABEL: func.func @matmul_depends(
// CHECK-NOT: scf.execute_region
// WHY: remark: 'linalg.matmul' is not fused with the product before it: a second operand of linalg.matmul depends on the first product
func.func @matmul_depends(
    %a: tensor<21x10xf32>,
    %b: tensor<10x130xf32>) -> (tensor<21x21xf32>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<21x130xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<21x130xf32>) -> tensor<21x130xf32>
  %p = linalg.matmul ins(%a, %b : tensor<21x10xf32>, tensor<10x130xf32>)
      outs(%p0 : tensor<21x130xf32>) -> tensor<21x130xf32>
  %h = linalg.map { math.tanh } ins(%p : tensor<21x130xf32>) outs(%p0_empty : tensor<21x130xf32>)
  %like = tensor.empty() : tensor<130x21xf32>
  %turned = linalg.transpose ins(%p : tensor<21x130xf32>) outs(%like : tensor<130x21xf32>) permutation = [1, 0]
  %o0_empty = tensor.empty() : tensor<21x21xf32>
  %o0 = linalg.fill ins(%zero : f32) outs(%o0_empty : tensor<21x21xf32>) -> tensor<21x21xf32>
  %o = linalg.matmul ins(%h, %turned : tensor<21x130xf32>, tensor<130x21xf32>)
      outs(%o0 : tensor<21x21xf32>) -> tensor<21x21xf32>
  return %o : tensor<21x21xf32>
}

// -----

// The second product starts from an op that would use the group's extra result.
// CHECK-LABEL: func.func @cycle(
// CHECK-NOT: scf.execute_region
// WHY: remark: 'linalg.matmul' is not fused with the product before it: {{.*}} would be a cycle
func.func @cycle(
    %a: tensor<21x10xf32>,
    %b: tensor<10x130xf32>,
    %c: tensor<130x9xf32>) -> (tensor<21x9xf32>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<21x130xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<21x130xf32>) -> tensor<21x130xf32>
  %p = linalg.matmul ins(%a, %b : tensor<21x10xf32>, tensor<10x130xf32>)
      outs(%p0 : tensor<21x130xf32>) -> tensor<21x130xf32>
  %h = linalg.map { math.tanh } ins(%p : tensor<21x130xf32>) outs(%p0_empty : tensor<21x130xf32>)
  %corner = tensor.extract_slice %h[0, 0] [21, 9] [1, 1] : tensor<21x130xf32> to tensor<21x9xf32>
  %o = linalg.matmul ins(%h, %c : tensor<21x130xf32>, tensor<130x9xf32>)
      outs(%corner : tensor<21x9xf32>) -> tensor<21x9xf32>
  return %o : tensor<21x9xf32>
}

// -----

// The same, through a scalar that a region captures.
// CHECK-LABEL: func.func @captured_cycle(
// CHECK-NOT: scf.execute_region
// WHY: remark: 'linalg.matmul' is not fused with the product before it: {{.*}} would be a cycle
func.func @captured_cycle(
    %a: tensor<21x10xf32>,
    %b: tensor<10x130xf32>,
    %c: tensor<130x9xf32>) -> (tensor<21x9xf32>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<21x130xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<21x130xf32>) -> tensor<21x130xf32>
  %p = linalg.matmul ins(%a, %b : tensor<21x10xf32>, tensor<10x130xf32>)
      outs(%p0 : tensor<21x130xf32>) -> tensor<21x130xf32>
  %c0 = arith.constant 0 : index
  %corner = tensor.extract %p[%c0, %c0] : tensor<21x130xf32>
  %h = linalg.generic {
      indexing_maps = [affine_map<(m, n) -> (m, n)>,
                       affine_map<(m, n) -> (m, n)>],
      iterator_types = ["parallel", "parallel"]}
      ins(%p : tensor<21x130xf32>) outs(%p0_empty : tensor<21x130xf32>) {
  ^bb0(%x: f32, %unused: f32):
    %moved = arith.subf %x, %corner : f32
    linalg.yield %moved : f32
  } -> tensor<21x130xf32>
  %o0_empty = tensor.empty() : tensor<21x9xf32>
  %o0 = linalg.fill ins(%zero : f32) outs(%o0_empty : tensor<21x9xf32>) -> tensor<21x9xf32>
  %o = linalg.matmul ins(%h, %c : tensor<21x130xf32>, tensor<130x9xf32>)
      outs(%o0 : tensor<21x9xf32>) -> tensor<21x9xf32>
  return %o : tensor<21x9xf32>
}

// -----

util.global private mutable @kept : tensor<21x130xf32>
util.global private mutable @weights = dense<0.125> : tensor<130x9xf32>

// The store would move after the group, and the load may not pass it.
// CHECK-LABEL: func.func @effects(
// CHECK-NOT: scf.execute_region
// WHY: remark: 'linalg.matmul' is not fused with the product before it: {{.*}} would be a cycle
func.func @effects(
    %a: tensor<21x10xf32>,
    %b: tensor<10x130xf32>) -> (tensor<21x9xf32>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<21x130xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<21x130xf32>) -> tensor<21x130xf32>
  %p = linalg.matmul ins(%a, %b : tensor<21x10xf32>, tensor<10x130xf32>)
      outs(%p0 : tensor<21x130xf32>) -> tensor<21x130xf32>
  %h = linalg.map { math.tanh } ins(%p : tensor<21x130xf32>) outs(%p0_empty : tensor<21x130xf32>)
  util.global.store %h, @kept : tensor<21x130xf32>
  %d = util.global.load @weights : tensor<130x9xf32>
  %o0_empty = tensor.empty() : tensor<21x9xf32>
  %o0 = linalg.fill ins(%zero : f32) outs(%o0_empty : tensor<21x9xf32>) -> tensor<21x9xf32>
  %o = linalg.matmul ins(%h, %d : tensor<21x130xf32>, tensor<130x9xf32>)
      outs(%o0 : tensor<21x9xf32>) -> tensor<21x9xf32>
  return %o : tensor<21x9xf32>
}

// -----

// The reshapes mix rows with columns.
// CHECK-LABEL: func.func @regrouped(
// CHECK-NOT: scf.execute_region
// WHY: remark: 'linalg.matmul' is not fused with the product before it: the second product does not sum along the columns of the first
func.func @regrouped(
    %a: tensor<21x10xf32>,
    %b: tensor<10x130xf32>,
    %c: tensor<65x9xf32>) -> (tensor<42x9xf32>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<21x130xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<21x130xf32>) -> tensor<21x130xf32>
  %p = linalg.matmul ins(%a, %b : tensor<21x10xf32>, tensor<10x130xf32>)
      outs(%p0 : tensor<21x130xf32>) -> tensor<21x130xf32>
  %h = linalg.map { math.tanh } ins(%p : tensor<21x130xf32>) outs(%p0_empty : tensor<21x130xf32>)
  %flat = tensor.collapse_shape %h [[0, 1]] : tensor<21x130xf32> into tensor<2730xf32>
  %halves = tensor.expand_shape %flat [[0, 1]] output_shape [42, 65] : tensor<2730xf32> into tensor<42x65xf32>
  %o0_empty = tensor.empty() : tensor<42x9xf32>
  %o0 = linalg.fill ins(%zero : f32) outs(%o0_empty : tensor<42x9xf32>) -> tensor<42x9xf32>
  %o = linalg.matmul ins(%halves, %c : tensor<42x65xf32>, tensor<65x9xf32>)
      outs(%o0 : tensor<42x9xf32>) -> tensor<42x9xf32>
  return %o : tensor<42x9xf32>
}
