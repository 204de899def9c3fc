"""`dotwise inspect` on real programs and kernels."""

import json
import re
import shutil
from pathlib import Path
from types import ModuleType

import pytest

from dotwise.cli import main
from dotwise.tools.inspection import report
from dotwise.tools.inspection.records import Record

pytestmark = pytest.mark.usefixtures("kernels")

PROGRAM = Path(__file__).with_name("program.py")
LINES = {
    number: found[1]
    for number, line in enumerate(PROGRAM.read_text(encoding="utf-8").splitlines(), 1)
    if (found := re.search(r"  # (.*)", line))
}
MMA_TF32, MMA = "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", "mma.sync.aligned.m16n8k16.row.col.f32."
ON_AMPERE = {
    "helper": (None, None, None, f"{MMA}f16.f16.f32"),
    "bare": ("tf32", False, "tf32", MMA_TF32),
    "passed on": ("tf32", False, "tf32", MMA_TF32),
    "pinned": ("ieee", True, "ieee", "FMA"),
    "wrapped": ("tf32rn", True, "tf32rn", MMA_TF32),
    "split": ("bf16x3", True, "bf16x3", f"{MMA}bf16.bf16.f32"),
    "unused": ("tf32", False, None, None),
}


@pytest.fixture
def inspect(tmp_path, monkeypatch, capfd):
    """Runs the command in a folder with a copy of the program."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(PROGRAM, "it.py")

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["inspect", *arguments])
        return stop.value.code, *capfd.readouterr()

    return run


def dots(out, target=None):
    found = [Record(**each) for each in json.loads(out) if target in (None, each["target"])]
    assert {Path(each.path).name for each in found} == {"it.py"}
    return {LINES[each.line]: (each.precision, each.asked, each.runs_as, each.instruction) for each in found}


@pytest.mark.oldest_triton
def test_a_program_runs_in_the_interpreter_with_its_own_arguments_and_status(inspect):
    status, out, err = inspect("--target", "sm_80", "--format", "json", "it.py", "--target", "3")
    assert (status, err.splitlines()[-1]) == (3, "given ['--target', '3']")
    assert dots(out) == ON_AMPERE | {"unused": ON_AMPERE["bare"]}


def test_the_dots_of_pytests_workers_fail_the_check(inspect):
    options = ("--target", "gfx942", "--fail-on", "unasked")
    status, out, err = inspect(
        *options,
        "-m",
        "pytest",
        "it.py",
        "-n",
        "1",
        "-W",
        "error::pytest.PytestWarning",
        "-p",
        "no:benchmark",
    )
    assert "1 passed" in out
    assert re.search(r"it.py:\d+ +kernel +fp32 +32x32x32 +tf32 \(unasked\) +v_mfma_f32_32x32x4_xf32", out)
    assert out.endswith("are the hardware table's.\n7 dots: 4 in TF32, 3 of them unasked.\n")
    assert (status, err.count("fails --fail-on unasked")) == (1, 3)


@pytest.mark.oldest_triton
def test_a_refusal_is_listed_and_pytorchs_setting_is_followed_for_the_target(inspect):
    Path("main.py").write_text("""
import torch, dotwise, it
torch.set_float32_matmul_precision("high")
for precision in ("tf32", dotwise.current_dot_precision("cpu")):
    it.kernel[1,](torch.ones(32, 32), torch.ones(32, 32), 32, precision)
""")
    status, out, _ = inspect("--target", "gfx950", "--fail-on", "tf32", "--format", "json", "main.py")
    found = {each["precision"]: each for each in json.loads(out) if LINES[each["line"]] == "passed on"}
    assert "must be one of" in found["tf32"]["refusal"]
    assert (status, found["bf16x3"]["instruction"]) == (0, "v_mfma_f32_32x32x16_bf16")


def test_a_program_without_dots_is_left_as_it_is_with_its_own_sitecustomize(inspect, monkeypatch, tmp_path):
    Path("sitecustomize.py").write_text("print('customised')")
    Path("main.py").write_text("import os, sys; print('triton' in sys.modules, flush=True); os._exit(5)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    assert inspect("main.py") == (5, "customised\nFalse\nNo dot was compiled.\n", "")


@pytest.mark.oldest_triton
@pytest.mark.compiles
def test_a_kernel_compiles_for_each_target_and_reads_the_same_from_the_cache_once_moved(inspect):
    options = ("--signature", "*fp32:16, *fp32, N=32", "--format", "json")
    status, out, _ = inspect("it.py::kernel", "--target", "sm_80,gfx90a", *options)
    assert (status, dots(out, "sm_80")) == (0, ON_AMPERE)
    assert dots(out, "gfx90a")["bare"] == ("ieee", False, "ieee", "v_mfma_f32_32x32x2f32")
    assert dots(out, "gfx90a")["wrapped"] == ("tf32rn", True, "ieee", "v_mfma_f32_32x32x2f32")
    Path("package").mkdir()
    Path("package/__init__.py").touch()
    shutil.move("it.py", "package")
    status, out, _ = inspect("--fail-on", "tf32", "package/it.py::kernel", "--target", "sm_80", *options)
    assert (status, dots(out)) == (1, ON_AMPERE)


@pytest.mark.compiles
def test_targets_stand_side_by_side_with_a_refusal(inspect):
    status, out, _ = inspect(
        "it.py::kernel", "--target", "sm_90,gfx950", "--signature", "*fp32,*fp32,64,tf32"
    )
    assert status == 0
    assert re.match(r"dot +sm_90 +gfx950\n", out)
    assert re.search(
        r"tf32 \(asked\) +refused\n +fp32 64x64x64 +wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32", out
    )
    line = int(re.search(r"gfx950 refuses it.py:(\d+): input_precision must be one of", out)[1])
    assert LINES[line] == "passed on"


@pytest.mark.oldest_triton
@pytest.mark.compiles
def test_an_autotuned_kernel_brings_its_own_constants_and_warps(inspect):
    _, out, _ = inspect("it.py::tuned", "--target", "sm_90", "--signature", "*fp32,*fp32")
    assert f"fp32 64x64x64  {MMA_TF32}" in out


def test_a_kernel_in_a_class_is_found_by_its_dotted_name():
    from triton import JITFunction

    from dotwise.tools.inspection.ahead import _find_kernel
    from tests.tools.inspection.program import kernel

    module = ModuleType("made")
    module.kernel = JITFunction(kernel.fn)
    text = "class Base:\n  own = staticmethod(kernel)\nclass Op(Base):\n  class Inner:\n    plain = kernel"
    exec(text, vars(module))
    assert {_find_kernel(module, name)[0] is module.kernel for name in ("Op.own", "Op.Inner.plain")} == {True}
    with pytest.raises(ValueError, match=r"it has kernel, Base\.own, Op\.own, Op\.Inner\.plain$"):
        _find_kernel(module, "own")


def test_a_compiler_that_crashes_is_a_refusal(inspect):
    Path("crash.py").write_text("import os; os.abort()")
    status, out, _ = inspect("crash.py::kernel", "--target", "sm_90")
    assert status == 1
    assert "sm_90 refuses crash.py:1: the compiler ended with status -6" in out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["gone.py"], "cannot read 'gone.py'"),
        (["--target", "h100", "it.py"], "unknown target 'h100'; use one of sm_70"),
        (["--fail-on", "slow", "it.py"], "unknown check 'slow' for --fail-on; use tf32"),
        (["--target", "sm_80,sm_90", "it.py"], "are for one kernel"),
        (["it.py::kernel"], "name the GPUs"),
        (["it.py::kernel", "--target", "sm_90", "--warps", "3"], "cannot have 3 warps"),
        (
            ["it.py::run", "--target", "sm_90"],
            "there is no kernel 'run' in that file; it has tl_dot, helper, kernel, tuned",
        ),
    ],
)
def test_a_wrong_call_is_one_line(inspect, arguments, words):
    status, out, err = inspect(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert words in err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("*fp32", "--signature lacks c, N; write a type"),
        ("*float, *fp32, 8", r"'\*float' is no type for a"),
        ("*fp32, *fp32, 8, N=8", "argument N is given twice; kernel takes a, c, N, PRECISION"),
        ("*fp32, *fp32, 8, None, 1", "argument number 5 does not exist"),
    ],
)
def test_a_wrong_signature_says_what_the_kernel_takes(text, words):
    from triton import JITFunction

    from dotwise.tools.inspection.signature import read_signature
    from tests.tools.inspection.program import kernel

    with pytest.raises(ValueError, match=words):
        read_signature(text, JITFunction(kernel.fn), {})


def test_a_name_in_the_table_stays_text():
    record = Record("/a\n\x1b[2J.py", 1, "kernel", "sm_90", "tl.dot", instruction="FMA")
    assert report.as_list([record])[1].startswith("/a\\n\\x1b[2J.py:1 ")


@pytest.mark.gpu
def test_on_a_gpu_a_second_run_lists_from_the_cache_what_the_first_compiled(inspect):
    first, second = (dots(inspect("--format", "json", "it.py")[1]) for _ in range(2))
    assert first == second
    assert (first["pinned"][:3], first["unused"][3]) == (("ieee", True, "ieee"), None)


@pytest.mark.gpu
def test_torch_compiles_own_dots_and_its_copies_of_ours_are_listed_each_time(inspect, monkeypatch, tmp_path):
    # The first run must compile the kernels, and the second must find them in the cache.
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "kernels"))
    Path("main.py").write_text("""
import torch, dotwise, it
torch.set_float32_matmul_precision("high")
options = {"max_autotune_gemm": True, "max_autotune_gemm_backends": "TRITON"}
options["test_configs.max_mm_configs"] = 1
x = torch.ones(256, 256, device="cuda")
dotwise.matmul(x, x, precision="fp16x3")
torch.compile(lambda x: it.run(x @ x), options=options, fullgraph=True)(x)
""")
    for _ in range(2):
        status, out, err = inspect("--format", "json", "main.py")
        assert status == 0, err
        found = {
            (each["function"], each["call"], each["precision"], each["asked"]) for each in json.loads(out)
        }
        assert {("kernel", "tl_dot", "tf32rn", True), ("kernel", "tl.dot", "tf32", False)} <= found
        assert any(name.startswith("triton_") and precision == "tf32" for name, _, precision, _ in found)


def test_a_check_fails_where_no_dot_was_compiled(inspect):
    Path("empty.py").touch()
    status, _, errors = inspect("--fail-on", "tf32", "empty.py")
    assert (status, "no dot was compiled" in errors, inspect("empty.py")[0]) == (1, True, 0)


@pytest.mark.oldest_triton
def test_raised_dots_are_listed_as_what_they_run_as_and_the_program_may_ask_for_its_gpu(inspect):
    Path("main.py").write_text("""
import torch, dotwise
assert torch.cuda.get_device_capability() == (9, 0)
dotwise.enable("highest")
import it
it.run(torch.ones(32, 32, device="cuda"))
""")
    status, out, err = inspect("--target", "sm_90", "--fail-on", "unasked", "--format", "json", "main.py")
    assert status == 0, err
    assert {name: dots(out)[name][:3] for name in ("bare", "split", "pinned", "wrapped")} == {
        "bare": ("tf32", False, "guarded bf16x6"),
        "split": ("bf16x3", True, "guarded bf16x6"),
        "pinned": ("ieee", True, "ieee"),
        "wrapped": ("tf32rn", True, "tf32rn"),
    }


@pytest.mark.compiles
def test_a_compiled_kernel_whose_twin_ran_in_its_place_is_not_listed(inspect, monkeypatch):
    Path("main.py").write_text("""
import torch, dotwise, it
from tests.override.kernels.card import card
with card(), dotwise.enabled("highest"):
    it.run(torch.ones(32, 32))
""")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=":")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    status, out, err = inspect("--fail-on", "unasked", "--format", "json", "main.py")
    assert (status, dots(out)["bare"]) == (0, ("tf32", False, "guarded bf16x6", f"{MMA}bf16.bf16.f32")), err


def test_on_intel_one_ieee_dot_keeps_the_whole_kernel_from_dpas(inspect):
    Path("main.py").write_text("import torch, it; x = torch.ones(64, 64); it.run(x); it.tuned[1,](x, x)")
    found = json.loads(inspect("--target", "pvc", "--format", "json", "main.py")[1])
    assert {(each["kernel"], each["instruction"]) for each in found} == {
        ("kernel", "FMA"),
        ("tuned", "dpas.tf32.tf32.8.8"),
    }


LARGE = """
import torch, triton, triton.language as tl
STAGES = 4 if torch.cuda.get_device_capability() >= (9, 0) else 1

@triton.autotune([triton.Config({}, num_warps=8, num_stages=STAGES)], [])
@triton.jit
def large(a, c, K, M: tl.constexpr, N: tl.constexpr):
    total = tl.zeros((M, M), tl.float32)
    for k in range(0, K, N):
        x = tl.load(a + (k + tl.arange(0, M)[:, None]) * N + tl.arange(0, N))
        total = tl.dot(x, tl.load(c + (k + tl.arange(0, M)[:, None]) * N + tl.arange(0, N)).T, total)
    tl.store(c + tl.arange(0, M)[:, None] * M + tl.arange(0, M), total)
"""


@pytest.mark.oldest_triton
@pytest.mark.compiles
def test_a_kernel_that_needs_more_shared_memory_than_the_card_has_is_a_refusal(inspect):
    Path("large.py").write_text(LARGE)
    options = (
        "--target",
        "sm_90",
        "--fail-on",
        "refusal",
        "--signature",
        "*fp32:16, *fp32:16, i32, 128, 128",
    )
    status, out, _ = inspect("large.py::large", *options)
    assert status == 1
    assert re.search(r"\nlarge +sm_90 +524,288 of 232,448 +\d+ of 255 +\d+\n", out), out
    assert "it needs 524,288 bytes of shared memory, and the card has 232,448" in out


@pytest.mark.compiles
def test_a_target_with_no_compiler_here_is_no_refusal_and_a_tile_too_small_for_tf32_runs_as_ieee(inspect):
    Path("large.py").write_text(LARGE)
    for side, depth in ((8, 8), (16, 4)):
        options = ("--fail-on", "refusal,tf32", "--signature", f"*fp32, *fp32, i32, {side}, {depth}")
        status, out, _ = inspect("large.py::large", "--target", "gfx942,pvc", *options)
        assert (status, "tf32 (unasked), runs as ieee" in out, "pvc is left out" in out) == (0, True, True), (
            out
        )
