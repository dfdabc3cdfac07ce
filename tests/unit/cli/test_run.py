"""`rowmax compile` and `rowmax run`, and the files between them."""

import json
import os
import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import rowmax
from rowmax.cli import tensor_files
from rowmax.errors import ArgumentError
from rowmax.testing import reference_attention

MODS = """import numpy as np, rowmax
slopes = rowmax.table(np.array([0.5, 0.25], np.float32))
def alibi(score, b, h, q, k): return score + slopes[h] * (k - q)
def misspelt(score, b, h, q, k): return scroe
def branching(b, h, q, k): return True if q > k else False
"""
SPEC = "--head-dim 8 --dtype bf16 --group 2 --kv-lengths --return-lse --score-mod mods.py:alibi"
MLIR = """!t = tensor<?x8xf32>
func.func @f(%q: !t, %k: !t, %v: !t, %scale: f32) -> !t {
  %out = iree_linalg_ext.attention <indexing_maps = [
      affine_map<(m, k1, k2, n) -> (m, k1)>, affine_map<(m, k1, k2, n) -> (k2, k1)>,
      affine_map<(m, k1, k2, n) -> (k2, n)>, affine_map<(m, k1, k2, n) -> ()>,
      affine_map<(m, k1, k2, n) -> (m, n)>]> ins(%q, %k, %v, %scale : !t, !t, !t, f32) outs(%q : !t) {
  ^bb0(%score: f32):
    iree_linalg_ext.yield %score : f32
  } -> !t
  return %out : !t
}
"""
RANDOM = np.random.default_rng(0)
Q, K, V = (RANDOM.standard_normal((2, heads, 9, 8)).astype(ml_dtypes.bfloat16) for heads in (2, 1, 1))
ARRAYS = {"q": Q, "k": K, "v": V, "kv_lengths": np.array([4, 9])}
OUT, LSE = reference_attention(
    **ARRAYS, return_lse=True, score_mod=lambda score, b, h, q, k: score + 0.5 ** (h + 1) * (k - q)
)


@pytest.fixture
def mods(cli):
    Path("mods.py").write_text(MODS)


@pytest.fixture
def kernel(cli, mods):
    cli(f"compile {SPEC} -o a.vmfb")
    for name, array in ARRAYS.items():
        np.save(name, array)
    np.savez("all.npz", **ARRAYS)


def check(out, lse):
    np.testing.assert_allclose(out.view(ml_dtypes.bfloat16).astype(float), OUT, atol=2e-2, rtol=2e-2)
    np.testing.assert_allclose(lse, LSE, atol=2e-2, rtol=2e-2)


def test_every_way_to_name_inputs_and_outputs(cli, kernel):
    np.savez_compressed("numbered.npz", *ARRAYS.values())
    np.savez(
        "other.npz",
        **{"layer:0": Q, "keys": np.asfortranarray(K), "v": V, "lengths": np.array([4, 9], ">i4")},
    )
    safetensors.numpy.save_file(ARRAYS, "all.safetensors")
    for inputs in (
        "q.npy k.npy v.npy kv_lengths.npy",
        "v=v.npy kv_lengths=[4,9] q.npy k.npy",
        "all.npz",
        "numbered.npz",
        "all.safetensors",
        "other.npz:layer:0 k=other.npz:keys v=other.npz other.npz:lengths",
    ):
        cli(f"run a.vmfb -o out.npz {inputs}")
        check(**np.load("out.npz"))
        os.remove("out.npz")
    cli("run a.vmfb all.npz -o out.npy -o lse.npy")
    check(np.load("out.npy"), np.load("lse.npy"))
    cli("run a.vmfb all.npz -o out.safetensors")
    assert tensor_files.read("out.safetensors")["out"].dtype == ml_dtypes.bfloat16
    check(**tensor_files.read("out.safetensors"))
    assert "out: bfloat16[2, 2, 9, 8]" in cli("run a.vmfb all.npz")
    assert "takes  kv_lengths: int32[batch]" in cli("run a.vmfb --signature")
    np.savez("more.npz", **ARRAYS, mask=np.ones(9, bool))
    assert "ignoring mask in more.npz" in cli.run("run a.vmfb more.npz").err


def test_a_failed_run_changes_no_file(cli, kernel):
    Path("out.npz").write_bytes(b"precious")
    Path("cut.vmfb").write_bytes(Path("a.vmfb").read_bytes()[:1000])
    np.save("f32.npy", Q.astype(np.float32))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for line, message in {
        "a.vmfb q.npy k.npy -o out.npz": "v is missing",
        "a.vmfb all.npz [1,2] q.npy -o out.npz": "q.npy is one input too many",
        "a.vmfb all.npz q=q.npy -o out.npz": "q is given twice",
        "a.vmfb all.npz mask=q.npy -o out.npz": "there is no argument 'mask'",
        "a.vmfb k.npy kv_lengths.npy q.npy v.npy -o out.npz": "not in the order q, k, v",
        "a.vmfb q.npy v.npy k.npy [4,9] -o out.npz": "v.npy would be k",
        "a.vmfb all.npz:q all.npz:v all.npz:k [4,9] -o out.npz": "all.npz:v would be k",
        "a.vmfb f32.npy k.npy v.npy [4,9] -o out.npz": "needs bfloat16",
        "a.vmfb q.npy k.npy v.npy [4,10] -o out.npz": "kv_lengths",
        "a.vmfb q.npy k.npy v.npy [4,8.5] -o out.npz": "fits int32",
        "a.vmfb q.npy k.npy v.npy [4,4294967300] -o out.npz": "fits int32",
        "a.vmfb all.npz:w -o out.npz": "has no array 'w'; it has q, k, v",
        "a.vmfb all.npz -o out.npy": "the results are out, lse",
        "a.vmfb all.npz -o out.txt": "must end in .npy",
        "a.vmfb all.npz -o out.npz -o nowhere/lse.npy": "no folder nowhere",
        "a.vmfb all.npz -o all.npz": "also an input",
        "cut.vmfb all.npz -o out.npz": "cut.vmfb",
    }.items():
        cli.refuses(f"run {line}", message)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_one_file_may_serve_two_arguments(cli, kernel):
    cli("run a.vmfb q.npy k.npy k.npy [4,9] -o twice.npz")
    cli("run a.vmfb q.npy k=k.npy v=k.npy [4,9] -o named.npz")
    assert np.load("twice.npz")["out"].tobytes() == np.load("named.npz")["out"].tobytes()


def test_an_updated_argument_goes_back_to_its_own_file_only(cli):
    cache, new = np.zeros((1, 1, 4, 8), np.float32), np.ones((1, 1, 1, 8), np.float32)
    rowmax.ops.compile(rowmax.append_kv, cache, cache.copy(), new, new, [0]).save("append.vmfb")
    for name, array in {"keys": cache, "values": cache, "k": new, "v": 2 * new}.items():
        np.save(name, array)
    line = "run append.vmfb keys.npy values.npy k.npy v.npy [2]"
    cli.refuses(f"{line} -o k.npy -o v.npy", "k.npy: it is also an input")
    cli.refuses(f"{line} -o values.npy -o keys.npy", "values.npy: it is also an input")
    cli(f"{line} -o keys.npy -o ./values.npy")
    assert np.load("keys.npy")[0, 0, :, 0].tolist() == [0, 0, 1, 0]
    assert np.load("values.npy")[0, 0, :, 0].tolist() == [0, 0, 2, 0]


def test_a_users_mlir_with_a_scalar(cli):
    Path("f.mlir").write_text(MLIR)
    q, k, v = (x[0, 0].astype(">f4") for x in (Q, K, V))
    np.savez("in.npz", q, k, v)
    cli("compile f.mlir -o f.vmfb")
    for source in ("f.vmfb", "f.mlir"):
        cli(f"run {source} in.npz -0.5 -o {source}.npy")
        expected = reference_attention(Q[:1, :1], K[:1], V[:1], scale=-0.5)[0, 0]
        np.testing.assert_allclose(np.load(f"{source}.npy"), expected, atol=2e-5, rtol=2e-5)
    assert "prefill" in cli("compile f.mlir --report")
    assert json.loads(cli("compile f.mlir --json"))["target"] == "cpu"
    assert "rowmax_prefill" in cli("compile f.mlir --emit assembly")
    assert "online_attention" in cli("compile f.mlir --emit online")
    cli.refuses("compile f.mlir -o f.mlir", "also an input")
    cli.refuses("compile f.mlir --causal -o f.vmfb", "--causal cannot change f.mlir")


def test_mlir_that_would_crash_iree_gets_a_diagnostic(cli, rowmax_opt):
    Path("f.mlir").write_text(MLIR.replace("-> (k2, n)", "-> (k2 floordiv 2, n)"))
    cli.refuses("compile f.mlir -o f.vmfb", "f.mlir:3:10: error:")
    rowmax_opt.refuses("f.mlir", "f.mlir:3:10: error:")


def test_flags_give_the_same_spec_as_python(cli):
    flags = (
        "--head-dim 8 --value-dim 4 --q-heads 4 --kv-heads 2 --layout bshd --causal bottom_right --scale 0"
    )
    spec = rowmax.AttentionSpec(
        8, value_dim=4, q_heads=4, kv_heads=2, layout="bshd", causal="bottom_right", scale=0, window=(5, None)
    )
    assert cli(f"compile {flags} --window 5,none --emit attention").strip() == (
        rowmax.compile(spec).mlir("attention").strip()
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o a.vmfb", "nothing to compile"),
        ("--head-dim 8", "-o OUT.vmfb"),
        ("--head-dim 8 -o .", "it is a folder"),
        ("--head-dim 0 -o a.vmfb", "head_dim is 0"),
        ("--head-dim 8 --dtype f64 -o a.vmfb", "f64"),
        ("--head-dim 8 --target cuda -o a.vmfb", "cuda:sm_80"),
        ("--head-dim 8 --score-mod mods.py -o a.vmfb", "FILE.py:NAME"),
        ("--head-dim 8 --score-mod none.py:f -o a.vmfb", "cannot read none.py"),
        ("--head-dim 8 --score-mod mods.py:other -o a.vmfb", "it has alibi, misspelt, branching"),
        ("--head-dim 8 --score-mod mods.py:misspelt -o a.vmfb", "mods.py, line 4: NameError"),
        ("--head-dim 8 --mask-mod mods.py:branching -o a.vmfb", "line 5"),
        ("--head-dim 8 --score-mod mods.py:alibi -o mods.py", "also an input"),
    ],
)
def test_mistakes_in_compile(cli, mods, flags, message):
    cli.refuses(f"compile {flags}", message)
    assert os.listdir() == ["mods.py"]


@pytest.mark.parametrize("suffix", tensor_files.SUFFIXES)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "int8", "bool"])
def test_files_keep_every_type(tmp_path, suffix, dtype):
    path = tmp_path / f"a{suffix}"
    for array in (np.arange(6).reshape(2, 3).astype(dtype).T, np.ones((), dtype), np.ones((0, 2), dtype)):
        path.write_bytes(tensor_files.encode(path, {"file": array}))
        back = tensor_files.read(path)
        back = tensor_files.typed(back if suffix == ".npy" else back["file"], array.dtype)
        assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


def test_big_endian_bfloat16(tmp_path):
    path = tmp_path / "a.npy"
    np.save(path, np.asfortranarray(Q).view(np.uint16).byteswap())
    path.write_bytes(path.read_bytes().replace(b"'<u2'", b"'>V2'", 1))
    assert tensor_files.read(path).tobytes() == Q.tobytes()


def test_nothing_is_unpickled(tmp_path):
    objects = np.array([{}], object)
    np.save(tmp_path / "a.npy", objects)
    np.savez(tmp_path / "a.npz", q=objects)
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(objects))
    for path in tmp_path.iterdir():
        with pytest.raises(ArgumentError, match=r"holds pickled objects|is a pickle"):
            tensor_files.read(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("suffix", tensor_files.SUFFIXES)
def test_a_damaged_file_is_an_error_of_ours(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    whole = tensor_files.encode(path, {"q": np.ones((2, 3), np.float32)})
    for place in range(len(whole)):
        path.write_bytes(whole[:place])
        with pytest.raises(ArgumentError, match=path.name):
            tensor_files.read(path)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x1B]) + whole[place + 1 :])
        try:
            tensor_files.read(path)
        except ArgumentError as error:
            assert path.name in str(error)
