import json
import sys
from importlib.util import find_spec

import numpy
import pytest
import torch
from safetensors.torch import save_file

from dotwise.cli import main
from dotwise.numerics.bounds import U, relative_bound
from dotwise.numerics.schemes import FP16X3
from dotwise.ops.gemm.cases import SUITES
from dotwise.tools.bench import clock, measure, steps
from dotwise.tools.bench.models import MODELS
from dotwise.tools.bench.suites import find_suite

A, B = torch.randn(8, 64), torch.randn(64, 4)


@pytest.fixture
def bench(cpu, capsys, monkeypatch, tmp_path):
    """Runs the command as on a machine with no GPU, and returns its status, output and errors."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(clock, "BURST", 1e-4)
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as exit:
            main(["bench", *arguments])
        return exit.value.code, *capsys.readouterr()

    return run


def cases(bench, *arguments):
    status, output, _ = bench(*arguments, "--format", "json")
    assert status == 0
    return json.loads(output, parse_constant=pytest.fail)["cases"]


def assert_refused(outcome, words):
    status, output, errors = outcome
    assert (status, output, errors.count("\n")) == (2, "", 1)
    assert words in errors


def test_with_no_gpu_it_prints_a_table_and_says_that_the_speed_up_needs_one(bench):
    status, output, _ = bench()
    assert status == 0
    assert "PyTorch float32" in output
    assert "The speed-up needs one" in output


def test_json_holds_both_layouts_with_figures_that_agree(bench):
    found = cases(bench, "--shape", "3x20x30x64")
    assert [case["name"] for case in found] == ["3x20x30x64 a@b", "3x20x30x64 a@b.T"]
    assert (found[0]["a_shape"], found[0]["b_shape"], found[0]["route"]) == (
        [3, 20, 64],
        [3, 64, 30],
        "torch",
    )
    baseline, level, scheme = found[0]["figures"]
    assert baseline["tflops"] * baseline["microseconds"] * 1e6 == pytest.approx(2 * 3 * 20 * 30 * 64)
    assert scheme["speedup"] == pytest.approx(baseline["microseconds"] / scheme["microseconds"])
    assert level["error"] == baseline["error"] > scheme["error"]
    assert 0 < scheme["worst"] <= relative_bound(FP16X3, 64) / U


def test_every_suite_is_made_of_valid_cases():
    assert len(find_suite("workload")) == 18
    assert all(len({case.name for _, case in find_suite(name)}) == len(SUITES[name]()) > 0 for name in SUITES)


@pytest.mark.parametrize(("name", "magic"), [("plot.png", b"\x89PNG"), ("plot.SVG", b"<?xml")])
def test_the_plot_is_written(bench, tmp_path, name, magic):
    assert bench("--shape", "1x1x1", "--plot", name)[0] == 0
    assert (tmp_path / name).read_bytes().startswith(magic)


def test_the_same_operands_give_the_same_errors_however_they_were_saved(bench):
    save_file({"a": A, "b": B}, "plain.safetensors")
    numpy.savez("named.npz", a=A, b=B)
    numpy.savez_compressed("unnamed.npz", A, B)
    numpy.savez("wide.npz", **{"layer.a": A.numpy().astype(">f8"), "layer.b": B.numpy().astype(">f4")})
    files = ["plain.safetensors", "named.npz", "unnamed.npz", "wide.npz"]
    found = cases(bench, *(f"--inputs={file}" for file in files))
    assert [case["name"] for case in found] == ["plain", "named", "unnamed", "layer (as float32)"]
    assert len({case["figures"][-1]["error"] for case in found}) == 1


def test_the_rows_that_are_checked_follow_no_pattern(bench, monkeypatch):
    monkeypatch.setattr("dotwise.ops.gemm.call.JUDGED", 1024)
    a = torch.randn(4096, 64) * (torch.arange(4096) % 2)[:, None]
    numpy.savez("masked.npz", a=a, b=B)
    assert cases(bench, "--inputs", "masked.npz")[0]["figures"][0]["error"] > 0


def test_vectors_zeros_and_inf_give_valid_figures(bench):
    special = A.clone()
    special[0, 0] = float("inf")
    pairs = {"vectors": (A[0], A[1]), "zeros": (0 * A, B), "inf": (special, B)}
    numpy.savez(
        "odd.npz",
        **{f"{name}.{side}": x for name in pairs for side, x in zip("ab", pairs[name], strict=True)},
    )
    worst = {case["name"]: case["figures"][0]["worst"] for case in cases(bench, "--inputs", "odd.npz")}
    assert worst["zeros"] == 0
    assert 0 < worst["inf"] <= 64
    assert worst["vectors"] <= 64


def test_a_name_from_the_users_file_stays_text(bench):
    name = "[/bold] $\\nope$ \x1b[2J :smile:"
    save_file({f"{name}.a": A, f"{name}.b": B}, "names.safetensors")
    status, output, _ = bench("--inputs", "names.safetensors", "--plot", "plot.png")
    assert status == 0
    assert repr(name) in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--shape", "4096x4096"], "'4096x4096'"),
        (["--shape", "0x8x8"], "'0x8x8'"),
        (["--shape", "99999999999x8x99999999999"], "does not fit in the memory"),
        (["--suite", "round"], "'round'"),
        (["--format", "xml"], "'xml'"),
        (["--plot", "plot.doc"], "'plot.doc'"),
        (["--plot", "nowhere/plot.png"], "'nowhere/plot.png'"),
        (["--inputs", "absent.npz"], "'absent.npz'"),
        (["--inputs", "weights.pt"], ".safetensors or .npz"),
        (["--fast"], "--fast"),
    ],
)
def test_a_wrong_call_gets_one_line_and_status_2(bench, arguments, words):
    assert_refused(bench(*arguments), words)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({}, "holds no tensors"),
        ({"a": A}, "'a' is not one of a pair"),
        ({"x": A, "w\n": B}, "'x' is not one of a pair"),
        ({"a": A, "b": A}, "(8, 64) and (8, 64)"),
        ({"a": A.long(), "b": B}, "'a' is int64"),
        ({"a": A[:0], "b": B}, "'a' is empty"),
        ({"a": A.double() * 1e300, "b": B}, "which overflow float32"),
        ({"a": A, "b": B.double() * 1e-300}, "all underflow in float32"),
        ({"a": A * 1e30, "b": B * 1e30}, "every element of its result overflows float32"),
        ({"a": numpy.array([None]), "b": B}, "allow_pickle"),
    ],
)
def test_a_file_with_the_wrong_contents_is_refused(bench, arrays, words):
    numpy.savez("wrong.npz", **arrays)
    assert_refused(bench("--inputs", "wrong.npz"), words)


@pytest.mark.parametrize("name", ["cut.npz", "cut.safetensors"])
@pytest.mark.parametrize("size", [0, 5, 1000])
def test_a_file_cut_short_is_refused(bench, tmp_path, name, size):
    numpy.savez("cut.npz", a=A, b=B)
    save_file({"a": A, "b": B}, "cut.safetensors")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:size])
    assert_refused(bench("--inputs", name), repr(name))


@pytest.mark.gpu
def test_on_a_gpu_every_peer_computes_the_product(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--shape", "2x200x136x130", "--format", "json"])
    for case in json.loads(capsys.readouterr().out)["cases"]:
        worst = {each["name"]: each["worst"] for each in case["figures"]}
        assert {"PyTorch float32", "Triton bf16x6", "dotwise"} <= set(worst)
        assert all((error > 128) == (name == "PyTorch TF32") for name, error in worst.items())


def test_models_run_scaled_down_on_a_cpu_with_errors_like_float32s(bench, monkeypatch):
    monkeypatch.setattr(steps, "ROUNDS", 1)
    status, output, _ = bench("--models", "--format", "json")
    models = json.loads(output)["models"]
    assert (status, [model["name"] for model in models]) == (0, list(MODELS))
    for model in models:
        package = MODELS[model["name"]].package
        assert bool(model["skipped"]) == bool(package and not find_spec(package))
        if not model["skipped"]:
            plain, ours = model["figures"]
            assert 0 < ours["output_error"] <= 1.5 * plain["output_error"]
            assert ours["output_error"] != plain["output_error"]
            if "training" in model["title"]:
                assert 0 < ours["gradient_error"] <= 1.5 * plain["gradient_error"]


def test_one_model_can_be_chosen(bench):
    assert "dotwise fp16x3" in bench("--model", "cdist")[1]
    assert_refused(bench("--model", "gpt5"), "use one of gpt2, vit")


@pytest.mark.parametrize(("more", "panels"), [((), 1), (("--shape", "8x8x64"), 2)])
def test_a_plot_shows_each_mode_of_a_program_where_the_report_has_it(bench, monkeypatch, more, panels):
    plot, drawn = pytest.importorskip("dotwise.tools.bench.plot"), []
    monkeypatch.setattr(plot, "save", lambda found, _: drawn.extend(plot.draw(found).axes))
    output = bench("--model", "cdist", *more, "--plot", "speed.png", "--format", "json")[1]
    figures = json.loads(output)["models"][0]["figures"]
    points = [each.get_offsets().tolist() for each in drawn[-1].collections]
    assert (len(drawn), points) == (panels, [[[x["speedup"], x["output_error"]]] for x in figures])
    assert [each.get_text() for each in drawn[-1].texts] == ["cdist"]


@pytest.mark.parametrize("model", ["cdist", "pairformer-training"])
def test_each_mode_of_a_compiled_program_has_a_graph_of_its_own(bench, monkeypatch, model):
    graphs, compile = [], torch.compile

    def counting(function, mode):
        return compile(function, backend=lambda graph, _: graphs.append(mode) or graph)

    monkeypatch.setattr(torch, "compile", counting)
    status, output, _ = bench("--model", model, "--compile", "max-autotune")
    assert (status, graphs) == (0, ["max-autotune"] * 2)
    assert "compiled (max-autotune)" in " ".join(output.split())
    assert "not finite" not in output


def test_compiling_is_refused_without_a_program_or_with_a_wrong_mode(bench):
    assert_refused(bench("--compile", "default"), "give it --model")
    assert_refused(bench("--models", "--compile", "default", "--plot", "speed.png"), "no --plot")
    assert_refused(bench("--models", "--compile", "fast"), "unknown mode 'fast'; use one of default")


@pytest.mark.parametrize(
    ("tflops", "ours", "words"),
    [
        (50, 900, None),
        (30, 900, "float32 reaches 30 TFLOP/s, where the table has 53"),
        (50, 3300, "it was routed, and is slower"),
    ],
)
def test_a_card_that_disagrees_with_the_table_is_told(tflops, ours, words):
    from dotwise.tools.bench.measure import Figures, Result
    from dotwise.tools.bench.report import disagreement

    figures = [Figures("PyTorch float32", 3000, tflops, 1, 0, 0), Figures("dotwise", ours, 1, 1, 0, 0)]
    note = disagreement([Result("it", (), (), "fp16x3", figures)], 53e12)
    assert words in note if words else note is None


@pytest.mark.parametrize("data", ["symmetric", "complex"])
def test_symmetric_and_complex_cases_are_held_against_float64(cpu, monkeypatch, data):
    from dotwise.ops.gemm import cases, contenders
    from dotwise.ops.gemm.call import Product

    monkeypatch.setattr("dotwise.tools.bench.clock.BURST", 1e-4)
    for case in cases.synthetic("32x32x64", data):
        a, b = case.load(cpu)
        assert a.is_complex() if data == "complex" else a.data_ptr() == b.data_ptr()
        result = measure.measure(case, Product, contenders.contenders(cpu), cpu, lambda: None)
        assert all(0 < each.worst < 2 * 64 for each in result.figures)


def test_a_plot_without_matplotlib_is_refused_with_the_extras_name(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert_refused(bench("--shape", "1x1x1", "--plot", "speed.png"), "install dotwise's `plot` extra")
