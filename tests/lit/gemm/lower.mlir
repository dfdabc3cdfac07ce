// RUN: rowmax-opt --rowmax-fuse-gemm-gemm --rowmax-lower-gemm-gemm --target=cpu:x86-64-v3 %s | FileCheck --check-prefix=CPU %s
// RUN: rowmax-opt --rowmax-fuse-gemm-gemm --rowmax-pipeline --target=cuda:sm_80 %s | FileCheck --check-prefix=GPU %s
// RUN: rowmax-opt --rowmax-pipeline %s | FileCheck --check-prefix=OFF %s

// Nothing is fused unless the pass is asked for.
// OFF-COUNT-4: linalg.matmul

// The only tensor that the kernel needs is its result.
// CPU-LABEL: func.func @narrow(
// CPU-NOT: linalg
// CPU: tensor.empty() : tensor<21x32xf32>
// CPU-NOT: tensor.empty
// CPU: "rowmax.launch"
// CPU: llvm.intr.fmuladd{{.*}}vector<8xf32>
// CPU-NOT: linalg
// GPU-LABEL: func.func @narrow(
// GPU-NOT: linalg
// GPU: flow.dispatch
// GPU-NOT: flow.dispatch
func.func @narrow(
    %a: tensor<21x16xf32>,
    %b: tensor<16x130xf32>,
    %c: tensor<130x32xf32>) -> (tensor<21x32xf32>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<21x130xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<21x130xf32>) -> tensor<21x130xf32>
  %p = linalg.matmul ins(%a, %b : tensor<21x16xf32>, tensor<16x130xf32>)
      outs(%p0 : tensor<21x130xf32>) -> tensor<21x130xf32>
  %o0_empty = tensor.empty() : tensor<21x32xf32>
  %o0 = linalg.fill ins(%zero : f32) outs(%o0_empty : tensor<21x32xf32>) -> tensor<21x32xf32>
  %o = linalg.matmul ins(%p, %c : tensor<21x130xf32>, tensor<130x32xf32>)
      outs(%o0 : tensor<21x32xf32>) -> tensor<21x32xf32>
  return %o : tensor<21x32xf32>
}

// Sums this wide do not fit a GPU's registers, so there the products are left to IREE.
// CPU-LABEL: func.func @wide(
// CPU-NOT: linalg
// CPU: "rowmax.launch"
// GPU-LABEL: func.func @wide(
// GPU-NOT: scf.execute_region
// GPU-COUNT-2: linalg.matmul
func.func @wide(
    %a: tensor<21x16xf32>,
    %b: tensor<16x130xf32>,
    %c: tensor<130x320xf32>) -> (tensor<21x320xf32>) {
  %zero = arith.constant 0.0 : f32
  %p0_empty = tensor.empty() : tensor<21x130xf32>
  %p0 = linalg.fill ins(%zero : f32) outs(%p0_empty : tensor<21x130xf32>) -> tensor<21x130xf32>
  %p = linalg.matmul ins(%a, %b : tensor<21x16xf32>, tensor<16x130xf32>)
      outs(%p0 : tensor<21x130xf32>) -> tensor<21x130xf32>
  %o0_empty = tensor.empty() : tensor<21x320xf32>
  %o0 = linalg.fill ins(%zero : f32) outs(%o0_empty : tensor<21x320xf32>) -> tensor<21x320xf32>
  %o = linalg.matmul ins(%p, %c : tensor<21x130xf32>, tensor<130x320xf32>)
      outs(%o0 : tensor<21x320xf32>) -> tensor<21x320xf32>
  return %o : tensor<21x320xf32>
}
