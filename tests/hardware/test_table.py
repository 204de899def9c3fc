import os
import re
import shutil
import subprocess

import pytest

from dotwise.hardware import TARGETS, Shape, find_target
from dotwise.hardware.facts import BITS_OF_TYPE
from dotwise.numerics.schemes import SCHEMES


def runnable(name):
    return [scheme.name for scheme in SCHEMES.values() if find_target(name).runs(scheme)]


@pytest.mark.parametrize("name", ["sm_70", "sm_75", "gfx1100", "gfx9999"])
def test_a_target_without_a_known_unit_runs_only_ieee(name):
    assert runnable(name) == ["ieee"]


def test_a_unit_that_flushes_subnormals_runs_no_float16_scheme():
    assert runnable("gfx90a") == ["ieee", "bf16x3", "bf16x6"]


def test_a_newer_nvidia_gpu_runs_every_scheme_but_no_level_trusts_its_speed():
    assert runnable("sm_130") == list(SCHEMES)
    assert find_target("sm_130").rates is None


@pytest.mark.parametrize(
    ("card", "pays"),
    [("NVIDIA H100 PCIe", True), ("NVIDIA H200", True), ("NVIDIA H20", False), ("H20-3e", False)],
)
def test_a_card_with_cut_down_tensor_coress_does_not_pay(card, pays):
    assert (find_target("sm_90", card).rates is not None) == pays


def test_intel_loads_tf32_as_32_bit_integers_and_uses_vnni_for_a_narrower_plain_b_alone():
    loads = TARGETS["pvc"].block_loads
    assert {load.element_bits for load in loads if load.bits == 32} == {32}
    assert {(load.operand, load.bits, load.transposed) for load in loads if load.vnni} == {
        ("B", 16, False),
        ("B", 8, False),
    }


def test_each_block_load_holds_one_operand_of_a_dpas():
    for each in TARGETS["pvc"].instructions:
        (m, n, k), bits = each.shape, BITS_OF_TYPE[each.type]
        sizes = [x.rows * x.columns * x.element_bits for x in TARGETS["pvc"].block_loads if x.bits == bits]
        assert sizes == [m * k * bits, k * n * bits, k * n * bits]


def ocloc(folder, target, type, shape):
    """The DPAS instructions, with their lanes, that Intel's compiler makes of OpenCL's product of that shape.

    It builds a call of a function that it does not know all the same, so only the assembly can tell.
    """
    opencl = {"tf32": "tf32", "fp16": "f16", "bf16": "bf16", "int8": "i8"}[type]
    name = f"intel_sub_group_{opencl}_{opencl}_matrix_mad_k{shape.k}" + "_f32" * (type == "tf32")
    a = {16: "short", 8: "int"}[shape.n]  # A lane's share of the 32 bytes of a row.
    a, c = f"{a}{shape.m}", f"{'int' if type == 'int8' else 'float'}{shape.m}"
    source = f"""
        {c} __attribute__((overloadable)) {name}({a} a, int8 b, {c} c);
        __attribute__((intel_reqd_sub_group_size({shape.n})))
        kernel void product(global {a} *a, global int8 *b, global {c} *c) {{
            int i = get_global_id(0);
            c[i] = {name}(a[i], b[i], c[i]);
        }}"""
    (folder / "product.cl").write_text(source, encoding="utf-8")
    environment = os.environ | {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder)}
    command = ["ocloc", "compile", "-q", "-file", "product.cl", "-device", target]
    subprocess.run(command, cwd=folder, env=environment, capture_output=True)
    assembly = "".join(path.read_text(encoding="utf-8") for path in folder.glob("*.visaasm"))
    return [(found, int(lanes)) for found, lanes in re.findall(r"(dpas\S+) \(M1, (\d+)\)", assembly)]


needs_ocloc = pytest.mark.skipif(not shutil.which("ocloc"), reason="needs Intel's ocloc")


@needs_ocloc
@pytest.mark.parametrize(
    ("target", "instruction"),
    [(name, each) for name in ("pvc", "dg2") for each in TARGETS[name].instructions],
    ids=lambda value: getattr(value, "type", value),
)
def test_each_dpas_shape_is_one_instruction_for_intels_compiler(tmp_path, target, instruction):
    found = ocloc(tmp_path, target, instruction.type, instruction.shape)
    assert found == [(instruction.name, instruction.shape.n)]


@needs_ocloc
@pytest.mark.parametrize(
    ("target", "type", "shape"),
    [("pvc", "fp16", Shape(8, 8, 16)), ("pvc", "fp16", Shape(8, 16, 32)), ("dg2", "tf32", Shape(8, 8, 8))],
)
def test_shapes_that_the_table_lacks_are_not(tmp_path, target, type, shape):
    assert ocloc(tmp_path, target, type, shape) == []
