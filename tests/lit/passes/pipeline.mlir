// RUN: rowmax-opt %s --rowmax-pipeline --mlir-print-ir-after-all -o %t.whole 2>&1 | FileCheck %s
// CHECK: IR Dump After rowmax-convert-to-online-attention
// CHECK: iree_linalg_ext.online_attention
// CHECK: IR Dump After rowmax-tile
// CHECK: "rowmax.launch"
// CHECK: IR Dump After rowmax-decompose
// CHECK: flow.dispatch

// A pass needs nothing but the IR: through text, in another process, the kernels are the same.
// RUN: rowmax-opt %s --rowmax-convert-to-online-attention --rowmax-tile -o %t.tiled
// RUN: rowmax-opt %t.tiled --rowmax-decompose | diff - %t.whole

// RUN: not rowmax-opt %t.tiled --rowmax-decompose="target=cpu:neoverse-n1" 2>&1 | FileCheck %s --check-prefix=OTHER
// OTHER: error: {{.*}} was tiled for cpu, so it cannot be decomposed for cpu:neoverse-n1

// RUN: not rowmax-opt %s --rowmax-convert-to-online-attention --rowmax-decompose 2>&1 | FileCheck %s --check-prefix=ORDER
// ORDER: pipeline.mlir:{{[0-9]+:[0-9]+}}: error: {{.*}} must be tiled first

#q = affine_map<(b, m, k1, k2, n) -> (b, m, k1)>
#k = affine_map<(b, m, k1, k2, n) -> (b, k2, k1)>
#v = affine_map<(b, m, k1, k2, n) -> (b, k2, n)>
#s = affine_map<(b, m, k1, k2, n) -> ()>
#o = affine_map<(b, m, k1, k2, n) -> (b, m, n)>
!q = tensor<2x256x64xf32>
!k = tensor<2x256x64xf32>
!v = tensor<2x256x64xf32>
!o = tensor<2x256x64xf32>
func.func @attention(%q: !q, %k: !k, %v: !v, %scale: f32) -> !o {
  %empty = tensor.empty() : !o
  %out = iree_linalg_ext.attention <indexing_maps = [#q, #k, #v, #s, #o]>
      ins(%q, %k, %v, %scale : !q, !k, !v, f32) outs(%empty : !o) {
  ^bb0(%score: f32):
    %row = iree_linalg_ext.index 1 : index
    %key = iree_linalg_ext.index 3 : index
    %keep = arith.cmpi sle, %key, %row : index
    %excluded = arith.constant 0xFF800000 : f32
    %masked = arith.select %keep, %score, %excluded : f32
    iree_linalg_ext.yield %masked : f32
  } -> !o
  return %out : !o
}
