// RUN: rowmax-opt %s --split-input-file --rowmax-convert-to-online-attention | FileCheck %s

// The state is f32 whatever the inputs. After it: a reciprocal, a product and one truncation.

// CHECK-LABEL: func.func @attention(
// CHECK-SAME: %[[Q:[a-z0-9_]+]]: tensor<2x10x4096x128xf16>, %[[K:[a-z0-9_]+]]: tensor<2x10x4096x128xf16>, %[[V:[a-z0-9_]+]]: tensor<2x10x4096x128xf16>, %[[SCALE:[a-z0-9_]+]]: f16
// CHECK: %[[ZERO:.+]] = arith.constant 0.000000e+00 : f32
// CHECK: %[[LOWEST:.+]] = arith.constant -3.40282347E+38 : f32
// CHECK: %[[NONE:.+]] = arith.constant 0.000000e+00 : f32
// CHECK: %[[ACC:.+]] = linalg.fill ins(%[[ZERO]] : f32) {{.*}} -> tensor<2x10x4096x128xf32>
// CHECK: %[[MAX:.+]] = linalg.fill ins(%[[LOWEST]] : f32) {{.*}} -> tensor<2x10x4096xf32>
// CHECK: %[[SUM:.+]] = linalg.fill ins(%[[NONE]] : f32) {{.*}} -> tensor<2x10x4096xf32>
// CHECK: %[[STATE:.+]]:3 = iree_linalg_ext.online_attention
// CHECK-SAME: ins(%[[Q]], %[[K]], %[[V]], %[[SCALE]] :
// CHECK-SAME: outs(%[[ACC]], %[[MAX]], %[[SUM]] :
// CHECK: %[[OUT:.+]] = linalg.generic {{.*}} ins(%[[STATE]]#0, %[[STATE]]#2 :
// CHECK-NEXT: ^bb0(%[[VALUE:[a-z0-9_]+]]: f32, %[[TOTAL:[a-z0-9_]+]]: f32,
// CHECK: %[[ONE:.+]] = arith.constant 1.000000e+00 : f32
// A row with no key has a sum of 0, and must not be divided by it.
// CHECK: %[[EMPTY:.+]] = arith.cmpf oeq, %[[TOTAL]],
// CHECK: %[[SAFE:.+]] = arith.select %[[EMPTY]], %[[ONE]], %[[TOTAL]]
// CHECK: %[[RECIPROCAL:.+]] = arith.divf %[[ONE]], %[[SAFE]] : f32
// CHECK: %[[PRODUCT:.+]] = arith.mulf %[[RECIPROCAL]], %[[VALUE]] : f32
// CHECK: %[[NARROW:.+]] = arith.truncf %[[PRODUCT]] : f32 to f16
// CHECK: linalg.yield %[[NARROW]]
// CHECK: return %[[OUT]]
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

// -----

// An f32 result needs no truncation, and the region and the mask are kept.

// CHECK-LABEL: func.func @region_and_mask(
// CHECK-NOT: iree_linalg_ext.attention
// CHECK: iree_linalg_ext.online_attention {{.*}} f32, tensor<256x256xi1>)
// CHECK-DAG: iree_linalg_ext.index 1
// CHECK-DAG: iree_linalg_ext.index 3
// CHECK: %[[MASKED:.+]] = arith.select
// CHECK: iree_linalg_ext.yield %[[MASKED]]
// CHECK: arith.divf
// CHECK-NOT: arith.truncf
// CHECK: return
#q = affine_map<(b, m, k1, k2, n) -> (b, m, k1)>
#k = affine_map<(b, m, k1, k2, n) -> (b, k2, k1)>
#v = affine_map<(b, m, k1, k2, n) -> (b, k2, n)>
#s = affine_map<(b, m, k1, k2, n) -> ()>
#m = affine_map<(b, m, k1, k2, n) -> (m, k2)>
#o = affine_map<(b, m, k1, k2, n) -> (b, m, n)>
!q = tensor<2x256x64xf32>
!k = tensor<2x256x64xf32>
!v = tensor<2x256x64xf32>
!o = tensor<2x256x64xf32>
!m = tensor<256x256xi1>
func.func @region_and_mask(%q: !q, %k: !k, %v: !v, %scale: f32, %mask: !m) -> !o {
  %empty = tensor.empty() : !o
  %out = iree_linalg_ext.attention <indexing_maps = [#q, #k, #v, #s, #m, #o]>
      ins(%q, %k, %v, %scale, %mask : !q, !k, !v, f32, !m) outs(%empty : !o) {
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
