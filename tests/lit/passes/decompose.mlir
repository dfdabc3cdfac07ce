// RUN: rowmax-opt %s --target=cpu:x86-64-v4 --rowmax-convert-to-online-attention --rowmax-tile --rowmax-decompose \
// RUN:   | FileCheck %s -DLANES=16
// RUN: rowmax-opt %s --target=cpu:x86-64-v3 --rowmax-convert-to-online-attention --rowmax-tile --rowmax-decompose \
// RUN:   | FileCheck %s -DLANES=8
// RUN: rowmax-opt %s --target=cpu:neoverse-n1 --rowmax-convert-to-online-attention --rowmax-tile --rowmax-decompose \
// RUN:   | FileCheck %s -DLANES=4

// The steps of the online softmax in order, in the f32 vectors of AVX-512, AVX2 and NEON. Within the key
// loop nothing is truncated, and only K and V are extended, as they are loaded.

// CHECK-LABEL: stream.executable private @rowmax_prefill
// CHECK-NOT: {{"rowmax\.|iree_linalg_ext|arith.truncf}}
// CHECK: arith.constant dense<-3.40282347E+38> : vector<[[LANES]]xf32>
// CHECK-NOT: arith.truncf

// 1. S = Q K^T, in a tile of registers.
// CHECK: scf.for {{.*}} -> (vector<[[LANES]]xf32>, vector<[[LANES]]xf32>, vector<[[LANES]]xf32>, vector<[[LANES]]xf32>
// CHECK-NOT: arith.truncf
// CHECK: llvm.intr.fmuladd{{.*}} -> vector<[[LANES]]xf32>
// CHECK-NOT: arith.truncf

// 2. The new maximum, and the factor that rescales the old state. exp2 ends in a shift into the exponent.
// CHECK: arith.cmpf {{[ou][gl][te]}}, {{.*}}xf32>
// CHECK-NOT: arith.{{extf|truncf}}
// CHECK: arith.subf {{.*}} : vector<[[LANES]]xf32>
// CHECK-NOT: arith.{{extf|truncf}}
// CHECK: arith.constant dense<-1.44269502> : vector<[[LANES]]xf32>
// CHECK-NOT: arith.{{extf|truncf}}
// CHECK: arith.shli {{.*}} : vector<[[LANES]]xi32>
// CHECK-NOT: arith.{{extf|truncf}}

// 3. P = exp2(S - max), and its row sums added to the rescaled sum.
// CHECK: scf.for
// CHECK-NOT: arith.{{extf|truncf}}
// CHECK: arith.subf
// CHECK-NOT: arith.{{extf|truncf}}
// CHECK: arith.shli
// CHECK-NOT: arith.{{extf|truncf}}
// CHECK: scf.yield
// CHECK-NOT: arith.{{extf|truncf}}
// CHECK: %[[RESCALED:.+]] = arith.mulf {{.*}} : vector<[[LANES]]xf32>
// CHECK-NEXT: arith.addf %[[RESCALED]],
// CHECK-NOT: arith.truncf

// 4. P V in a tile of registers, which is added to the rescaled f32 accumulator.
// CHECK: scf.for {{.*}} -> (vector<[[LANES]]xf32>, vector<[[LANES]]xf32>, vector<[[LANES]]xf32>, vector<[[LANES]]xf32>
// CHECK-NOT: arith.truncf
// CHECK: llvm.intr.fmuladd{{.*}} -> vector<[[LANES]]xf32>
// CHECK-NOT: arith.truncf
// CHECK: llvm.load {{.*}} -> vector<[[LANES]]xf32>
// CHECK-NOT: arith.truncf

// After the loop: the reciprocal of the sum, a product, and the truncation.
// CHECK: %[[RECIPROCAL:.+]] = arith.divf {{.*}} : vector<[[LANES]]xf32>
// CHECK: arith.mulf %[[RECIPROCAL]],
// CHECK: arith.truncf {{.*}}xf32> to vector<{{[0-9]+}}xf16>

// CHECK-LABEL: func.func @attention(
// CHECK-NOT: {{"rowmax\.|iree_linalg_ext}}
// CHECK: flow.dispatch @rowmax_prefill
#q = affine_map<(b, h, m, k1, k2, n) -> (b, h, m, k1)>
#k = affine_map<(b, h, m, k1, k2, n) -> (b, h, k2, k1)>
#v = affine_map<(b, h, m, k1, k2, n) -> (b, h, k2, n)>
#s = affine_map<(b, h, m, k1, k2, n) -> ()>
#o = affine_map<(b, h, m, k1, k2, n) -> (b, h, m, n)>
!t = tensor<2x10x4096x128xf16>
func.func @attention(%q: !t, %k: !t, %v: !t, %scale: f16) -> !t {
  %empty = tensor.empty() : !t
  %out = iree_linalg_ext.attention <indexing_maps = [#q, #k, #v, #s, #o]>
      ins(%q, %k, %v, %scale : !t, !t, !t, f16) outs(%empty : !t) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !t
  return %out : !t
}
