// RUN: rowmax-opt --split-input-file --rowmax-fuse-gemm-gemm %s | FileCheck %s
// tests/e2e/gemm/test_fusion.py runs these functions.

// Named ops.
// CHECK-LABEL: func.func @matmul(
// CHECK: %[[FUSED:.+]] = scf.execute_region -> tensor<21x9xf32>
// CHECK-NEXT: linalg.matmul
// CHECK-NEXT: linalg.map
// CHECK-NEXT: linalg.matmul
// CHECK-NEXT: scf.yield
// CHECK-NEXT: } {rowmax.gemm_gemm}
// CHECK-NEXT: return %[[FUSED]]
func.func @matmul(
    %a: tensor<21x10xf32>,
    %b: tensor<10x130xf32>,
    %c: tensor<130x9xf32>) -> (tensor<21x9xf32>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<21x130xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<21x130xf32>) -> tensor<21x130xf32>
  %p = linalg.matmul ins(%a, %b : tensor<21x10xf32>, tensor<10x130xf32>)
      outs(%p0 : tensor<21x130xf32>) -> tensor<21x130xf32>
  %h = linalg.map { math.tanh } ins(%p : tensor<21x130xf32>) outs(%p0_empty : tensor<21x130xf32>)
  %o0_empty = tensor.empty() : tensor<21x9xf32>
  %o0 = linalg.fill ins(%zero : f32) outs(%o0_empty : tensor<21x9xf32>) -> tensor<21x9xf32>
  %o = linalg.matmul ins(%h, %c : tensor<21x130xf32>, tensor<130x9xf32>)
      outs(%o0 : tensor<21x9xf32>) -> tensor<21x9xf32>
  return %o : tensor<21x9xf32>
}

// -----

// Every size is dynamic. To ask for a size of the product is not to depend on it.
// CHECK-LABEL: func.func @batch_matmul(
// CHECK: linalg.broadcast
// CHECK: scf.execute_region
// CHECK-NEXT: linalg.batch_matmul
// CHECK: arith.addf
// CHECK: math.tanh
// CHECK: linalg.batch_matmul
// CHECK: } {rowmax.gemm_gemm}
func.func @batch_matmul(
    %a: tensor<?x?x?xf32>,
    %b: tensor<?x?x?xf32>,
    %c: tensor<?x?x?xf32>,
    %bias: tensor<?xf32>) -> (tensor<?x?x?xf32>) {
  %zero = arith.constant 0.0 : f32
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %c2 = arith.constant 2 : index
  %batch = tensor.dim %a, %c0 : tensor<?x?x?xf32>
  %m = tensor.dim %a, %c1 : tensor<?x?x?xf32>
  %n = tensor.dim %b, %c2 : tensor<?x?x?xf32>
  %p0_empty = tensor.empty(%batch, %m, %n) : tensor<?x?x?xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
  %p = linalg.batch_matmul ins(%a, %b : tensor<?x?x?xf32>, tensor<?x?x?xf32>)
      outs(%p0 : tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
  %rows = tensor.dim %p, %c1 : tensor<?x?x?xf32>
  %like = tensor.empty(%batch, %rows, %n) : tensor<?x?x?xf32>
  %biases = linalg.broadcast ins(%bias : tensor<?xf32>) outs(%like : tensor<?x?x?xf32>) dimensions = [0, 1]
  %s = linalg.map { arith.addf } ins(%p, %biases : tensor<?x?x?xf32>, tensor<?x?x?xf32>) outs(%like : tensor<?x?x?xf32>)
  %h = math.tanh %s : tensor<?x?x?xf32>
  %width = tensor.dim %c, %c2 : tensor<?x?x?xf32>
  %o0_empty = tensor.empty(%batch, %rows, %width) : tensor<?x?x?xf32>
  %o0 = linalg.fill ins(%zero : f32) outs(%o0_empty : tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
  %o = linalg.batch_matmul ins(%h, %c : tensor<?x?x?xf32>, tensor<?x?x?xf32>)
      outs(%o0 : tensor<?x?x?xf32>) -> tensor<?x?x?xf32>
  return %o : tensor<?x?x?xf32>
}

// -----

// Generics with transposed weights. The second adds to an argument, and the cast after it joins too.
// CHECK-LABEL: func.func @generics(
// CHECK: scf.execute_region -> tensor<21x9xf16>
// CHECK-COUNT-3: linalg.generic
// CHECK: arith.truncf
// CHECK: } {rowmax.gemm_gemm}
// CHECK-NEXT: return
func.func @generics(
    %a: tensor<21x10xf16>,
    %b: tensor<130x10xf16>,
    %c: tensor<9x130xf16>,
    %gate: tensor<21xf32>,
    %start: tensor<21x9xf32>) -> (tensor<21x9xf16>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<21x130xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<21x130xf32>) -> tensor<21x130xf32>
  %p = linalg.generic {
      indexing_maps = [affine_map<(m, n, k) -> (m, k)>,
                       affine_map<(m, n, k) -> (n, k)>,
                       affine_map<(m, n, k) -> (m, n)>],
      iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%a, %b : tensor<21x10xf16>, tensor<130x10xf16>) outs(%p0 : tensor<21x130xf32>) {
  ^bb0(%x: f16, %y: f16, %acc: f32):
    %wide_x = arith.extf %x : f16 to f32
    %wide_y = arith.extf %y : f16 to f32
    %term = arith.mulf %wide_x, %wide_y : f32
    %sum = arith.addf %acc, %term : f32
    linalg.yield %sum : f32
  } -> tensor<21x130xf32>
  %h = linalg.generic {
      indexing_maps = [affine_map<(m, n) -> (m, n)>,
                       affine_map<(m, n) -> (m)>,
                       affine_map<(m, n) -> (m, n)>],
      iterator_types = ["parallel", "parallel"]}
      ins(%p, %gate : tensor<21x130xf32>, tensor<21xf32>) outs(%p0_empty : tensor<21x130xf32>) {
  ^bb0(%x: f32, %g: f32, %unused: f32):
    %positive = arith.maximumf %x, %zero : f32
    %gated = arith.mulf %positive, %g : f32
    linalg.yield %gated : f32
  } -> tensor<21x130xf32>
  %o = linalg.generic {
      indexing_maps = [affine_map<(m, w, n) -> (m, n)>,
                       affine_map<(m, w, n) -> (w, n)>,
                       affine_map<(m, w, n) -> (m, w)>],
      iterator_types = ["parallel", "parallel", "reduction"]}
      ins(%h, %c : tensor<21x130xf32>, tensor<9x130xf16>) outs(%start : tensor<21x9xf32>) {
  ^bb0(%x: f32, %y: f16, %acc: f32):
    %wide_y = arith.extf %y : f16 to f32
    %term = arith.mulf %x, %wide_y : f32
    %sum = arith.addf %acc, %term : f32
    linalg.yield %sum : f32
  } -> tensor<21x9xf32>
  %narrow = arith.truncf %o : tensor<21x9xf32> to tensor<21x9xf16>
  return %narrow : tensor<21x9xf16>
}

// -----

// A convolution with strides and dilations, whose pixels become the rows.
// CHECK-LABEL: func.func @convolution(
// CHECK: scf.execute_region
// CHECK-NEXT: linalg.conv_2d_nhwc_hwcf
// CHECK: tensor.collapse_shape
// CHECK-NEXT: linalg.matmul
// CHECK: } {rowmax.gemm_gemm}
func.func @convolution(
    %x: tensor<2x11x9x3xf32>,
    %w: tensor<3x2x3x20xf32>,
    %c: tensor<20x7xf32>) -> (tensor<70x7xf32>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<2x5x7x20xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<2x5x7x20xf32>) -> tensor<2x5x7x20xf32>
  %p = linalg.conv_2d_nhwc_hwcf {strides = dense<[2, 1]> : tensor<2xi64>, dilations = dense<[1, 2]> : tensor<2xi64>}
      ins(%x, %w : tensor<2x11x9x3xf32>, tensor<3x2x3x20xf32>)
      outs(%p0 : tensor<2x5x7x20xf32>) -> tensor<2x5x7x20xf32>
  %h = linalg.map { math.tanh } ins(%p : tensor<2x5x7x20xf32>) outs(%p0_empty : tensor<2x5x7x20xf32>)
  %flat = tensor.collapse_shape %h [[0, 1, 2], [3]] : tensor<2x5x7x20xf32> into tensor<70x20xf32>
  %o0_empty = tensor.empty() : tensor<70x7xf32>
  %o0 = linalg.fill ins(%zero : f32) outs(%o0_empty : tensor<70x7xf32>) -> tensor<70x7xf32>
  %o = linalg.matmul ins(%flat, %c : tensor<70x20xf32>, tensor<20x7xf32>)
      outs(%o0 : tensor<70x7xf32>) -> tensor<70x7xf32>
  return %o : tensor<70x7xf32>
}

// -----

// The intermediate is the right side of the second product.
// CHECK-LABEL: func.func @channels_first(
// CHECK: scf.execute_region -> (tensor<2x7x42xf32>, tensor<2x20x6x7xf32>)
// CHECK-NEXT: linalg.conv_2d_nchw_fchw
// CHECK: linalg.batch_matmul
// CHECK: } {rowmax.gemm_gemm}
func.func @channels_first(
    %x: tensor<2x3x8x9xf32>,
    %w: tensor<20x3x3x3xf32>,
    %c: tensor<2x7x20xf32>) -> (tensor<2x7x42xf32>, tensor<2x20x6x7xf32>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<2x20x6x7xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<2x20x6x7xf32>) -> tensor<2x20x6x7xf32>
  %p = linalg.conv_2d_nchw_fchw ins(%x, %w : tensor<2x3x8x9xf32>, tensor<20x3x3x3xf32>)
      outs(%p0 : tensor<2x20x6x7xf32>) -> tensor<2x20x6x7xf32>
  %h = linalg.map { math.tanh } ins(%p : tensor<2x20x6x7xf32>) outs(%p0_empty : tensor<2x20x6x7xf32>)
  %flat = tensor.collapse_shape %h [[0], [1], [2, 3]] : tensor<2x20x6x7xf32> into tensor<2x20x42xf32>
  %o0_empty = tensor.empty() : tensor<2x7x42xf32>
  %o0 = linalg.fill ins(%zero : f32) outs(%o0_empty : tensor<2x7x42xf32>) -> tensor<2x7x42xf32>
  %o = linalg.batch_matmul ins(%c, %flat : tensor<2x7x20xf32>, tensor<2x20x42xf32>)
      outs(%o0 : tensor<2x7x42xf32>) -> tensor<2x7x42xf32>
  return %o, %h : tensor<2x7x42xf32>, tensor<2x20x6x7xf32>
}

// -----

// Each intermediate that has other users becomes an extra result.
// CHECK-LABEL: func.func @other_users(
// CHECK: %[[FUSED:.+]]:3 = scf.execute_region
// CHECK-NEXT: %[[P:.+]] = linalg.matmul
// CHECK-NEXT: %[[H:.+]] = linalg.map
// CHECK-NEXT: %[[O:.+]] = linalg.matmul
// CHECK-NEXT: scf.yield %[[O]], %[[P]], %[[H]]
// CHECK: return %[[FUSED]]#0, %[[FUSED]]#1, %[[FUSED]]#2
func.func @other_users(
    %a: tensor<21x10xf32>,
    %b: tensor<10x130xf32>,
    %c: tensor<130x9xf32>) -> (tensor<21x9xf32>, tensor<21x130xf32>, tensor<21x130xf32>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<21x130xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<21x130xf32>) -> tensor<21x130xf32>
  %p = linalg.matmul ins(%a, %b : tensor<21x10xf32>, tensor<10x130xf32>)
      outs(%p0 : tensor<21x130xf32>) -> tensor<21x130xf32>
  %h = linalg.map { math.tanh } ins(%p : tensor<21x130xf32>) outs(%p0_empty : tensor<21x130xf32>)
  %o0_empty = tensor.empty() : tensor<21x9xf32>
  %o0 = linalg.fill ins(%zero : f32) outs(%o0_empty : tensor<21x9xf32>) -> tensor<21x9xf32>
  %o = linalg.matmul ins(%h, %c : tensor<21x130xf32>, tensor<130x9xf32>)
      outs(%o0 : tensor<21x9xf32>) -> tensor<21x9xf32>
  return %o, %p, %h : tensor<21x9xf32>, tensor<21x130xf32>, tensor<21x130xf32>
}

// -----

// Ops that the second product needs stay before the group. Those that need the first move after it.
// CHECK-LABEL: func.func @intervening(
// CHECK: math.absf
// CHECK: %[[FUSED:.+]]:2 = scf.execute_region
// CHECK: } {rowmax.gemm_gemm}
// CHECK-NEXT: linalg.reduce { arith.addf } ins(%[[FUSED]]#1
// CHECK-NEXT: linalg.map { arith.mulf }
// CHECK-NEXT: return
func.func @intervening(
    %a: tensor<21x10xf32>,
    %b: tensor<10x130xf32>,
    %c: tensor<130x9xf32>) -> (tensor<21x9xf32>, tensor<21xf32>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<21x130xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<21x130xf32>) -> tensor<21x130xf32>
  %p = linalg.matmul ins(%a, %b : tensor<21x10xf32>, tensor<10x130xf32>)
      outs(%p0 : tensor<21x130xf32>) -> tensor<21x130xf32>
  %sums0_empty = tensor.empty() : tensor<21xf32>
  %sums0 = linalg.fill ins(%zero : f32) outs(%sums0_empty : tensor<21xf32>) -> tensor<21xf32>
  %sums = linalg.reduce { arith.addf } ins(%p : tensor<21x130xf32>) outs(%sums0 : tensor<21xf32>) dimensions = [1]
  %squares = linalg.map { arith.mulf } ins(%sums, %sums : tensor<21xf32>, tensor<21xf32>) outs(%sums0_empty : tensor<21xf32>)
  %h = linalg.map { math.tanh } ins(%p : tensor<21x130xf32>) outs(%p0_empty : tensor<21x130xf32>)
  %like = tensor.empty() : tensor<130x9xf32>
  %d = linalg.map { math.absf } ins(%c : tensor<130x9xf32>) outs(%like : tensor<130x9xf32>)
  %o0_empty = tensor.empty() : tensor<21x9xf32>
  %o0 = linalg.fill ins(%zero : f32) outs(%o0_empty : tensor<21x9xf32>) -> tensor<21x9xf32>
  %o = linalg.matmul ins(%h, %d : tensor<21x130xf32>, tensor<130x9xf32>)
      outs(%o0 : tensor<21x9xf32>) -> tensor<21x9xf32>
  return %o, %squares : tensor<21x9xf32>, tensor<21xf32>
}

// -----

// A second operand may come from a product of its own.
// CHECK-LABEL: func.func @gated(
// CHECK: %[[UP:.+]] = linalg.matmul
// CHECK: scf.execute_region
// CHECK: linalg.map { arith.mulf } ins(%{{.+}}, %[[UP]]
// CHECK: } {rowmax.gemm_gemm}
func.func @gated(
    %a: tensor<21x10xf32>,
    %b: tensor<10x130xf32>,
    %c: tensor<130x9xf32>,
    %b2: tensor<10x130xf32>) -> (tensor<21x9xf32>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<21x130xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<21x130xf32>) -> tensor<21x130xf32>
  %p = linalg.matmul ins(%a, %b : tensor<21x10xf32>, tensor<10x130xf32>)
      outs(%p0 : tensor<21x130xf32>) -> tensor<21x130xf32>
  %u0_empty = tensor.empty() : tensor<21x130xf32>
  %u0 = linalg.fill ins(%zero : f32) outs(%u0_empty : tensor<21x130xf32>) -> tensor<21x130xf32>
  %up = linalg.matmul ins(%a, %b2 : tensor<21x10xf32>, tensor<10x130xf32>)
      outs(%u0 : tensor<21x130xf32>) -> tensor<21x130xf32>
  %g = linalg.map { math.tanh } ins(%p : tensor<21x130xf32>) outs(%p0_empty : tensor<21x130xf32>)
  %h = linalg.map { arith.mulf } ins(%g, %up : tensor<21x130xf32>, tensor<21x130xf32>) outs(%p0_empty : tensor<21x130xf32>)
  %o0_empty = tensor.empty() : tensor<21x9xf32>
  %o0 = linalg.fill ins(%zero : f32) outs(%o0_empty : tensor<21x9xf32>) -> tensor<21x9xf32>
  %o = linalg.matmul ins(%h, %c : tensor<21x130xf32>, tensor<130x9xf32>)
      outs(%o0 : tensor<21x9xf32>) -> tensor<21x9xf32>
  return %o : tensor<21x9xf32>
}

// -----

// The elementwise op updates the product in place.
// CHECK-LABEL: func.func @in_place(
// CHECK: scf.execute_region -> tensor<21x9xf32>
// CHECK-NEXT: linalg.matmul
// CHECK-NEXT: linalg.generic
// CHECK: linalg.matmul
// CHECK: } {rowmax.gemm_gemm}
func.func @in_place(
    %a: tensor<21x10xf32>,
    %b: tensor<10x130xf32>,
    %c: tensor<130x9xf32>,
    %bias: tensor<130xf32>) -> (tensor<21x9xf32>) {
  %p0 = arith.constant dense<0.0> : tensor<21x130xf32>
  %p = linalg.matmul ins(%a, %b : tensor<21x10xf32>, tensor<10x130xf32>)
      outs(%p0 : tensor<21x130xf32>) -> tensor<21x130xf32>
  %h = linalg.generic {
      indexing_maps = [affine_map<(m, n) -> (n)>, affine_map<(m, n) -> (m, n)>],
      iterator_types = ["parallel", "parallel"]}
      ins(%bias : tensor<130xf32>) outs(%p : tensor<21x130xf32>) {
  ^bb0(%y: f32, %x: f32):
    %sum = arith.addf %x, %y : f32
    linalg.yield %sum : f32
  } -> tensor<21x130xf32>
  %o0 = arith.constant dense<0.0> : tensor<21x9xf32>
  %o = linalg.matmul ins(%h, %c : tensor<21x130xf32>, tensor<130x9xf32>)
      outs(%o0 : tensor<21x9xf32>) -> tensor<21x9xf32>
  return %o : tensor<21x9xf32>
}
