"""Registers, shared memory and instructions, as the report and the assembly give them."""

import json
import re

import pytest
from support.executors import EMULATED

import rowmax
from rowmax.codegen.backend import machine_for
from rowmax.codegen.cuda import sass, usage
from rowmax.target import Target, listing

GPUS = [name for name, _ in listing() if not name.startswith("cpu")]
INSTRUCTIONS = {
    "cuda": "mma.sync.aligned.m16n8k16",
    "rocm:gfx9": "v_mfma_f32_16x16x",
    "rocm:gfx1": "v_wmma_f32",
}
CAUSAL = {"causal": "bottom_right"}
VARIANTS = {
    "64": (64, "float16", {}),
    "96-masked": (96, "bfloat16", {"mask": "bool"}),
    "128-biased": (128, "bfloat16", {"mask": "float32", "softcap": 30.0, "return_lse": True, **CAUSAL}),
    "128-paged-int8": (128, "float16", {"form": "paged", "kv_dtype": "int8", "k_scale": True, **CAUSAL}),
    "127": (127, "float16", CAUSAL),
    "128-f32": (128, "float32", CAUSAL),
}


def compiled(target, depth=128, dtype="float16", options=CAUSAL):
    if target.startswith("cuda") and usage.find_tool("ptxas") is None:
        pytest.skip("ptxas is not installed: pip install nvidia-cuda-nvcc")
    return rowmax.compile(rowmax.AttentionSpec(depth, dtype, group=4, **options), target)


def check_resources(kernel):
    report = kernel.report()
    assert report.spills == 0 and 0 < report.registers <= 256 and "ptxas" not in report.note, str(report)
    assert 0 < report.shared_memory <= machine_for(Target.parse(kernel.target)).limits.workgroup_bytes
    assert 0 < report.occupancy <= 1
    (wanted,) = (name for prefix, name in INSTRUCTIONS.items() if kernel.target.startswith(prefix))
    assert report.instruction.startswith(wanted)
    return report


@pytest.mark.full
@pytest.mark.parametrize("target", [name for name in GPUS if name != "cuda:sm_90"])  # See test_hopper.py.
def test_head_dim_128_fits_every_target(target):
    kernel = compiled(target)
    report, assembly = check_resources(kernel), kernel.assembly()
    launches = report.launches.values()
    assert assembly.count(report.instruction) == sum(launch.matrix_instructions for launch in launches)
    if target.startswith("rocm"):
        stated = re.findall(r"\.group_segment_fixed_size: (\d+)", assembly)
        assert list(map(int, stated)) == [launch.shared_memory for launch in launches]
        assert re.search(r"global_load_(dwordx4|b128)", assembly) and not re.search(
            r"\t(flat|scratch)_", assembly
        )
    else:
        assert "cp.async.cg.shared.global" in assembly and "ldmatrix.sync.aligned.m8n8.x4.trans" in assembly
        assert not re.search(r"\b(ld|st)\.(local|v\d|[bfus]\d)", assembly)


@pytest.mark.full
def test_the_key_loop_is_no_longer_than_tritons():
    if usage.find_tool("nvdisasm") is None:
        pytest.skip("nvdisasm is not installed: pip install nvidia-cuda-nvdisasm")
    kernel = rowmax.compile(rowmax.AttentionSpec(128, "float16"), "cuda:sm_80")
    loop = sass.key_loop(sass.disassemble(kernel.assembly()), "rowmax_prefill")
    assert loop.per_mebiflop <= 1040 and loop.opcodes["LDGSTS"] == 16 and loop.opcodes["BAR"] == 1, loop
    check_resources(kernel)


@pytest.mark.full
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("target", GPUS)
def test_variants_do_not_spill(target, variant, request):
    if (target, variant) == ("cuda:sm_90", "128-biased"):
        request.applymarker(pytest.mark.xfail(reason="the wgmma walk spills two registers", strict=True))
    check_resources(compiled(target, *VARIANTS[variant]))


@pytest.mark.parametrize("target", EMULATED)
def test_the_report_is_a_mapping_an_object_and_a_table(target):
    report = compiled(target).report()
    assert report["registers"] == report.registers == max(x["registers"] for x in report.launches.values())
    assert json.loads(json.dumps(report)) == report
    title, headings, prefill, *others = str(report).splitlines()
    assert title == f"{target}: {report.instruction}" and "occupancy" in headings
    assert prefill.split()[0] == "prefill" and str(report.launches.prefill.shared_memory) in prefill.split()
    assert [line.split()[0] for line in others] == ["decode", "merge"]
    with pytest.raises(AttributeError, match="it has target"):
        _ = report.speed


def test_without_ptxas_the_report_says_what_it_lacks(monkeypatch):
    kernel = compiled("cuda:sm_80")
    monkeypatch.setattr(usage, "find_tool", lambda name: None)
    report = kernel.report()
    assert report.registers is report.spills is report.occupancy is None
    assert report.shared_memory > 0 and "nvidia-cuda-nvcc" in str(report)


def test_the_report_of_a_cpu():
    target = Target.parse("cpu")
    report = rowmax.compile(rowmax.AttentionSpec(32, group=2, value_dim=24, return_lse=True)).report()
    assert (report.lanes, report.registers) == (target.lanes, target.registers)
    vectors, keys = report.launches.prefill.register_tile
    assert vectors * keys < target.registers and f"{vectors} x {keys}" in str(report)


def test_a_head_dim_that_does_not_fit_is_refused_by_name():
    with pytest.raises(rowmax.RowmaxError, match=r"float32 at head dims 576 and 576 needs \d+ bytes.*gfx942"):
        rowmax.compile(rowmax.AttentionSpec(576), "rocm:gfx942")
