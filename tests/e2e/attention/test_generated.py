"""Compile and run what tools/generate_e2e_attention_tests.py writes."""

import json

import numpy as np
import pytest
from support.executors import EMULATED, executor, full

import generate_e2e_attention_tests as generator
import rowmax
from rowmax.cli import tensor_files

QUICK = ("plain", "documents", "paged", "varlen")


def generate_and_run(on, folder, *flags):
    assert generator.main(["--target", on.target, "--output", str(folder), *flags]) == 0
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["cases"]
    for case in manifest["cases"]:
        kernel = rowmax.compile(folder / case["mlir"], manifest["target"])
        results = on.call(kernel, **tensor_files.read(str(folder / case["inputs"])))
        expected = np.load(folder / case["expected"]).values()
        for ours, theirs in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
            assert theirs.dtype == np.float64 and ours.shape == theirs.shape
            limit = case["tolerance"]
            np.testing.assert_allclose(ours.astype(np.float64), theirs, limit, limit, err_msg=case["name"])
    return manifest


@pytest.mark.parametrize("variant", [*QUICK, *full(*(v for v in generator.VARIANTS if v not in QUICK))])
def test_small_variants_on_the_cpu(cpu, tmp_path, variant):
    generate_and_run(cpu, tmp_path, "--variants", variant)


@pytest.mark.parametrize("variant", ["plain", *full(*generator.OPTIONS)])
@pytest.mark.parametrize("target", [*EMULATED, "gpu"])
def test_small_variants_on_gpus(tmp_path, target, variant):
    generate_and_run(executor(target), tmp_path, "--dtype", "f16", "--variants", variant)


@pytest.mark.parametrize(("shapes", "dtype"), [("medium", "bf16"), ("large", "f16")])
@pytest.mark.parametrize("target", ["cpu", "gpu", *full(*EMULATED)])
def test_larger_shapes(tmp_path, target, shapes, dtype):
    manifest = generate_and_run(executor(target), tmp_path, "--dtype", dtype, "--shapes", shapes)
    if shapes == "large":
        assert [list(case["shape"].values()) for case in manifest["cases"]] == [[2, 1024, 128, 128, 64, 1.0]]


def test_each_operand_has_its_own_type(cpu, tmp_path):
    flags = ["--query-type", "f16", "--key-type", "f8E4M3FN", "--value-type", "i8", "--shapes", "large"]
    assert generate_and_run(cpu, tmp_path, *flags)["dtypes"] == ["float16", "float8_e4m3fn", "int8"]


def test_the_seed_decides_the_files(tmp_path):
    def inputs(name, seed):
        generator.main(["-o", str(tmp_path / name), "--variants", "all", "--seed", seed])
        return {path.name: path.read_bytes() for path in (tmp_path / name).glob("*.safetensors")}

    first = inputs("a", "1")
    assert len(first) == 2 * len(generator.VARIANTS)
    assert first == inputs("b", "1") != inputs("c", "2")


def test_a_mistake_is_one_line(tmp_path, capsys):
    assert generator.main(["-o", str(tmp_path / "out"), "--dtype", "f64"]) == 1
    assert capsys.readouterr().err.startswith("error: q has element type f64")
    assert not (tmp_path / "out").exists()
