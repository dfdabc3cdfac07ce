// RUN: rowmax-opt %s --split-input-file --target=cpu:x86-64-v3 --rowmax-convert-to-online-attention --rowmax-tile | FileCheck %s

// A workgroup loads its queries once, and its loop over the keys carries f32 state.

// CHECK-LABEL: func.func @attention(
// CHECK-SAME: %[[Q:[a-z0-9_]+]]: tensor<2x10x4096x128xf16>, %[[K:[a-z0-9_]+]]: tensor<2x10x4096x128xf16>, %[[V:[a-z0-9_]+]]: tensor<2x10x4096x128xf16>
// Neither the scores nor the accumulator exist at full size.
// CHECK-NOT: 4096x{{4096|128xf32}}
// CHECK: "rowmax.launch"
// CHECK: %[[Q_TILE:.+]] = "rowmax.load_tile"(%[[Q]],
// CHECK: -> tensor<[[ROWS:[0-9]+]]x128xf16>
// CHECK: %[[FINAL:.+]]:3 = scf.for %[[START:[a-z0-9_]+]] =
// CHECK-SAME: iter_args(%[[ACC:[a-z0-9_]+]] = %{{[a-z0-9_]+}}, %[[MAX:[a-z0-9_]+]] = %{{[a-z0-9_]+}}, %[[SUM:[a-z0-9_]+]] =
// CHECK-SAME: -> (tensor<[[ROWS]]x128xf32>, tensor<[[ROWS]]xf32>, tensor<[[ROWS]]xf32>)
// CHECK-NOT: arith.{{extf|truncf}}
// CHECK: %[[K_TILE:.+]] = "rowmax.load_tile"(%[[K]], %[[START]],
// CHECK: %[[V_TILE:.+]] = "rowmax.load_tile"(%[[V]], %[[START]],
// CHECK-NOT: arith.{{extf|truncf}}
// CHECK: %[[NEXT:.+]]:3 = iree_linalg_ext.online_attention
// CHECK-SAME: ins(%[[Q_TILE]], %[[K_TILE]], %[[V_TILE]],
// CHECK-SAME: outs(%[[ACC]], %[[MAX]], %[[SUM]] :
// CHECK-NOT: arith.{{extf|truncf}}
// CHECK: scf.yield %[[NEXT]]#0, %[[NEXT]]#1, %[[NEXT]]#2
// CHECK: "rowmax.store_tile"(%{{.+}}, %[[FINAL]]#0, %[[FINAL]]#1, %[[FINAL]]#2)
// CHECK: arith.divf
// CHECK: name = "prefill"
// CHECK-NOT: name = "decode"
// CHECK: return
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

// One query over many keys gets the decode schedule, with the keys split and the parts merged.

// CHECK-LABEL: func.func @decode(
// CHECK-NOT: name = "prefill"
// CHECK: scf.for
// CHECK: iree_linalg_ext.online_attention
// CHECK: name = "decode"
// CHECK: name = "merge"
#q = affine_map<(b, m, k1, k2, n) -> (b, m, k1)>
#k = affine_map<(b, m, k1, k2, n) -> (b, k2, k1)>
#v = affine_map<(b, m, k1, k2, n) -> (b, k2, n)>
#s = affine_map<(b, m, k1, k2, n) -> ()>
#o = affine_map<(b, m, k1, k2, n) -> (b, m, n)>
!q = tensor<1x1x64xf32>
!k = tensor<1x16384x64xf32>
!v = tensor<1x16384x64xf32>
!o = tensor<1x1x64xf32>
func.func @decode(%q: !q, %k: !k, %v: !v, %scale: f32) -> !o {
  %empty = tensor.empty() : !o
  %out = iree_linalg_ext.attention <indexing_maps = [#q, #k, #v, #s, #o]>
      ins(%q, %k, %v, %scale : !q, !k, !v, f32) outs(%empty : !o) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !o
  return %out : !o
}

// -----

// A transposed K is read where it is: its tile takes the column before the key.

// CHECK-LABEL: func.func @transposed(
// CHECK-SAME: %[[K:[a-z0-9_]+]]: tensor<2x64x300xf32>
// CHECK-NOT: linalg.{{transpose|generic}}
// CHECK: "rowmax.load_tile"(%[[K]],
// CHECK-NEXT: ^bb0(%[[KEY:[a-z0-9_]+]]: i64, %[[COLUMN:[a-z0-9_]+]]: i64)
// CHECK: "rowmax.yield"(%{{[a-z0-9_]+}}, %[[COLUMN]], %[[KEY]])
#q = affine_map<(b, m, k1, k2, n) -> (b, m, k1)>
#k = affine_map<(b, m, k1, k2, n) -> (b, k1, k2)>
#v = affine_map<(b, m, k1, k2, n) -> (b, k2, n)>
#s = affine_map<(b, m, k1, k2, n) -> ()>
#o = affine_map<(b, m, k1, k2, n) -> (b, m, n)>
!q = tensor<2x256x64xf32>
!k = tensor<2x64x300xf32>
!v = tensor<2x300x64xf32>
!o = tensor<2x256x64xf32>
func.func @transposed(%q: !q, %k: !k, %v: !v, %scale: f32) -> !o {
  %empty = tensor.empty() : !o
  %out = iree_linalg_ext.attention <indexing_maps = [#q, #k, #v, #s, #o]>
      ins(%q, %k, %v, %scale : !q, !k, !v, f32) outs(%empty : !o) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !o
  return %out : !o
}

// -----

// A region that excludes keys bounds the loop, and moves into a mask that only partial blocks apply.

// CHECK-LABEL: func.func @causal(
// CHECK: scf.while
// CHECK: scf.for
// CHECK: "rowmax.mask_tile"(%{{[0-9]+}})
// CHECK: %[[KEEP:.+]] = arith.cmpi
// CHECK: "rowmax.yield"(%[[KEEP]],
// CHECK: iree_linalg_ext.online_attention
// CHECK-NEXT: ^bb0(%[[SCORE:[a-z0-9_]+]]: f32)
// CHECK-NOT: arith.select
// CHECK: iree_linalg_ext.yield %[[SCORE]]
#q = affine_map<(b, m, k1, k2, n) -> (b, m, k1)>
#k = affine_map<(b, m, k1, k2, n) -> (b, k2, k1)>
#v = affine_map<(b, m, k1, k2, n) -> (b, k2, n)>
#s = affine_map<(b, m, k1, k2, n) -> ()>
#o = affine_map<(b, m, k1, k2, n) -> (b, m, n)>
!q = tensor<2x256x64xf32>
!k = tensor<2x256x64xf32>
!v = tensor<2x256x64xf32>
!o = tensor<2x256x64xf32>
func.func @causal(%q: !q, %k: !k, %v: !v, %scale: f32) -> !o {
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

// -----

// A mask that is shared by the batch is never expanded. Each block scans it, and is skipped if it is empty.

// CHECK-LABEL: func.func @mask(
// CHECK-SAME: %[[MASK:[a-z0-9_]+]]: tensor<256x256xi1>
// CHECK-NOT: tensor<2x256x256
// CHECK: scf.for
// CHECK: "rowmax.most"(%[[MASK]],
// CHECK: scf.if
// CHECK: "rowmax.mask_tile"
// CHECK: tensor.extract %[[MASK]]
// CHECK: iree_linalg_ext.online_attention
// CHECK: } else {
// CHECK-NEXT: scf.yield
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
func.func @mask(%q: !q, %k: !k, %v: !v, %scale: f32, %mask: !m) -> !o {
  %empty = tensor.empty() : !o
  %out = iree_linalg_ext.attention <indexing_maps = [#q, #k, #v, #s, #m, #o]>
      ins(%q, %k, %v, %scale, %mask : !q, !k, !v, f32, !m) outs(%empty : !o) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !o
  return %out : !o
}
