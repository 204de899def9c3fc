"""`dotwise.report`: the verdict, the set-up, what is coarse, and the object that a block gives."""

import gc
import json
import time
from copy import deepcopy
from functools import partial
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import dotwise
from dotwise.override import hooks
from dotwise.runtime import choices
from tests.support import setting


def on_meta(make):
    with torch.device("meta"):
        return make()


def steps(model, x, count=3):
    for _ in range(count):
        model(x).sum().backward()


@pytest.fixture
def mlp():
    return on_meta(
        lambda: (
            nn.Sequential(nn.Linear(4096, 4096), nn.GELU(), nn.Linear(4096, 4096)),
            torch.empty(8192, 4096),
        )
    )


@pytest.fixture
def convolution():
    return on_meta(lambda: (nn.Conv2d(256, 256, 3), torch.empty(16, 256, 64, 64)))


def test_the_verdict_comes_first_and_the_other_work_is_broken_down(mlp):
    with dotwise.report(target="sm_90") as found:
        steps(*mlp)
    lines, saved = str(found).splitlines(), found.as_dict()
    assert lines[0] == "Use it: call dotwise.enable() at the start of the program."
    assert f"{found.gain:.2f} times as fast as in plain float32" in lines[1]
    assert f"TF32 mode would be about {saved['tf32_gain']:.2f}" in lines[1]
    assert 2.5 < found.gain == saved["gain_over_float32"] < saved["tf32_gain"]
    assert {"gelu", "gelu_backward"} <= set(saved["other_work"])
    assert sum(saved["other_work"].values()) == pytest.approx(saved["other_seconds"])
    assert ("Other work: " in str(found), "Nothing is coarser than float32." in lines) == (True, True)


def test_under_highest_the_verdict_names_its_tf32_rival_and_gives_the_gain_over_float32(convolution):
    with dotwise.report("highest", target="sm_90") as found:
        steps(*convolution)
    saved, text = found.as_dict(), str(found)
    assert saved["gain"] < 1 < saved["gain_over_float32"]
    assert text.startswith("Use it for accuracy")
    assert f"{saved['gain']:.2f} times as fast as under the program's own settings, which allow TF32" in text
    assert f"about {saved['gain_over_float32']:.2f} times as fast as plain float32" in text


def test_16_bit_products_share_one_line_and_no_row_is_at_zero(mlp):
    model, x = (each.bfloat16() for each in mlp)
    tiny = on_meta(lambda: torch.empty(2, 2))
    with dotwise.report(target="sm_90") as found:
        for _ in range(2):
            steps(model, x, 100)
            tiny @ tiny
    text = str(found)
    assert text.startswith("Do not use it: its products are in 16 bits")
    assert (text.count("all in bfloat16"), "2x2x2" in text, "0.0%" in text.replace("100.0%", "")) == (
        1,
        False,
        False,
    )
    assert "2x2x2" in {row["shape"] for row in found.as_dict()["rows"]}


def test_shapes_that_vary_share_a_row(mlp):
    model, x = mlp
    with dotwise.report(target="sm_90") as found:
        for rows in range(4000, 4040):
            model[0](x[:rows])
    assert str(found).count("40 shapes") == 1


class Costly(nn.Module):
    """Its constructor multiplies more than its steps do."""

    def __init__(self):
        super().__init__()
        self.layer, basis = nn.Linear(4096, 4096), torch.empty(64, 64)
        for _ in range(500):
            basis = (basis @ basis).sin()

    def forward(self, x):
        return self.layer(x)


@pytest.mark.parametrize("count", [1, 3])
def test_constructors_and_work_that_happens_once_are_set_up_and_leave_the_gain_alone(count):
    model, x = on_meta(lambda: (Costly(), torch.empty(8192, 4096)))
    with dotwise.report(target="sm_90") as alone:
        steps(model, x, count)
    with dotwise.report(target="sm_90") as found:
        if count > 1:
            torch.linalg.eigh(x[:4096])
        steps(on_meta(Costly), x, count)
    assert found.gain == pytest.approx(alone.gain, rel=0.01)
    assert {row["shape"] for row in found.as_dict()["rows"] if row["setup"]} == {
        "64x64x64",
        *["4096x4096"] * (count > 1),
    }
    assert ("64x64x64" in str(found), "Set-up is left out" in str(found)) == (False, True)


def test_a_single_pass_that_calls_one_layer_many_times_has_no_set_up():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 2)

        def forward(self, x):
            for _ in range(12):
                x = self.body(x)
            return self.head(x)

    model = Shared()
    with dotwise.report(target="sm_90") as found:
        model(torch.ones(3, 4))
    assert [row["setup"] for row in found.as_dict()["rows"]] == [False, False]


def coarse_of(found):
    return {each["what"]: each for each in found.as_dict()["coarse"]}


def mixed_program():
    convolution, lstm, x = nn.Conv2d(4, 4, 3), nn.LSTM(4, 4), torch.randn(2, 4, 6, 6)
    convolution(x)
    lstm(x[0, :, :, :4])
    x[0, 0] @ x[0, 0]


def test_what_is_coarse_is_listed_with_its_line_and_its_cure():
    with setting("high"), dotwise.report(target="sm_90") as found:
        mixed_program()
    first, coarse = mixed_program.__code__.co_firstlineno, coarse_of(found)
    assert {what: each["source"] for what, each in coarse.items()} == {
        "cuDNN's convolution": f"{__file__}:{first + 2}",
        "cuDNN's recurrent layer": f"{__file__}:{first + 3}",
        "cuBLAS": f"{__file__}:{first + 4}",
    }
    assert 'enable("highest")' in coarse["cuBLAS"]["cure"]
    assert all(f"test_block.py:{first + each} " in str(found) for each in (2, 3, 4))


def test_under_highest_the_check_fails_until_nothing_is_coarse():
    narrower = dotwise.enabled("highest", ops=["matmul", "convolution"])
    with setting("high"), dotwise.report("highest", target="sm_90", check=True) as found, narrower:
        mixed_program()
    assert (found.check, list(coarse_of(found))) == ("failed", ["cuDNN's recurrent layer"])
    assert "FAILED: 'highest' was asked for, and something is coarser" in str(found)
    with setting("high"), dotwise.report("highest", target="sm_90", check=True) as found:
        mixed_program()
    assert (found.check, coarse_of(found)) == ("passed", {})


def test_a_module_that_is_assigned_a_coarse_precision_fails_the_check_of_highest(mlp):
    with (
        dotwise.report("highest", target="sm_90", check=True) as found,
        dotwise.assign(mlp[0], {"2": "high"}),
    ):
        steps(*mlp)
    assert (found.check, "remove the program's own" in coarse_of(found)["a coarse scheme"]["cure"]) == (
        "failed",
        True,
    )


def test_on_a_cpu_the_check_of_highest_has_nothing_to_pass_on(cpu):
    with dotwise.report("highest", check=True) as found:
        mixed_program()
    assert (found.check, found.gain) == ("failed", None)


@pytest.mark.parametrize("target", [None, "sm_90"])
def test_a_block_that_raises_gives_its_report_and_its_error_and_leaves_the_drop_in_as_it_was(target):
    def state():
        patched = torch.autocast.__enter__, torch._VF.lstm
        return choices.in_force().choice, hooks.state.watcher, hooks.state.interceptor, patched

    def failing():
        dotwise.enable("tf32")
        torch.ones(3, 4) @ torch.ones(4, 5)
        raise KeyError("the program's own")

    with dotwise.enabled("high", ops=["matmul"]), dotwise.report(target=target) as outer:
        before = state()
        with pytest.raises(KeyError, match="own"), dotwise.report("highest", target=target) as found:
            failing()
        assert state() == before
        torch.ones(6, 7) @ torch.ones(7, 8)
    assert ("3x5x4" in str(found), "6x8x7" in str(found), "6x8x7" in str(outer)) == (True, False, True)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"precision": "float32"}, ValueError, "unknown precision 'float32'"),
        ({"target": "h100"}, ValueError, "unknown target 'h100'; the gain can be predicted for sm_80, sm_90"),
        ({"target": "gfx942"}, ValueError, "gains nothing on gfx942"),
        ({"target": 90}, TypeError, "unknown target 90"),
    ],
)
def test_a_wrong_argument_is_refused_before_the_block(options, error, words):
    with pytest.raises(error, match=words):
        dotwise.report(**options)


def test_it_is_saved_by_its_suffix_and_shown_in_a_notebook_with_names_as_text(tmp_path, convolution):
    name = "<b>$x$&"
    model = nn.Sequential()
    model.add_module(name, convolution[0])
    with dotwise.report(target="sm_90") as found:
        steps(model, convolution[1])
    for suffix in ("json", "HTML"):
        found.save(str(tmp_path / f"it.{suffix}"))
    assert json.loads((tmp_path / "it.json").read_text()) == found.as_dict()
    with pytest.raises(ValueError, match=r"end its name in \.json or \.html"):
        found.save(tmp_path / "it.txt")
    for html in (found._repr_html_(), (tmp_path / "it.HTML").read_text(encoding="utf-8")):
        tags, texts, parser = [], [], HTMLParser()
        parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append  # noqa: B023
        parser.feed(html)
        assert ("b" in tags, "svg" in tags, texts.count(name) > 2) == (False, True, True)
        assert any(each.endswith(", coarse") for each in texts)
    assert not {"html", "body"} & {each.strip("<>") for each in found._repr_html_().split()}


def test_a_product_of_upcast_values_is_set_beside_the_16_bit_product():
    x, weight = on_meta(lambda: torch.empty(2, 8192, 2048, dtype=torch.bfloat16))
    with dotwise.report(target="sm_90") as found:
        x.float() @ weight.float().T
    with dotwise.report(target="sm_90") as mixed:
        x.float() @ torch.empty_like(weight, dtype=torch.float32).T
    assert "torch.mm(a, b, out_dtype=torch.float32) would be about 3." in str(found)
    assert "out_dtype" not in str(mixed)


def test_16_bit_values_are_recognised_in_float32_operands():
    from dotwise.tools.run.upcasts import hold_16_bit_values

    a, b = torch.randn(2, 3, 80, 80)
    pairs = [(a.bfloat16(), b.bfloat16()), (a.half(), b.half()), (a.bfloat16(), b), (a.round(), b.round())]
    assert [hold_16_bit_values([x.float(), y.float()]) for x, y in pairs] == [True, True, False, False]


def test_explain_answers_for_a_target_wherever_the_tensors_are():
    large, small = on_meta(lambda: (torch.empty(4096, 4096), torch.empty(8, 8)))
    found = dotwise.explain(large, large.clone(), target="sm_90")
    assert (found.route, found.scheme, "as if on sm_90" in str(found)) == ("triton", "fp16x3", True)
    assert round(found.bound * 2**24) == 717
    assert dotwise.explain(large, large.clone(), precision="high", target="sm_90").scheme == "fp16x1"
    assert [dotwise.explain(x, x, target="sm_90").route for x in (small, large.half())] == ["torch"] * 2
    with pytest.raises(ValueError, match="gains nothing on sm_89"):
        dotwise.explain(large, large, target="sm_89")


def growth(work):
    """Return how many times as long four times the size takes, which is 16 for quadratic work."""

    def seconds(size):
        run = work(size)
        start = time.process_time()
        run()
        return time.process_time() - start

    return min(seconds(1600) / seconds(400) for _ in range(2))


@pytest.mark.timed
def test_modules_in_a_plain_list_take_linear_time():
    class Listed(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.others = nn.ModuleList(nn.Identity() for _ in range(size))
            self.layers = [nn.Linear(2, 2) for _ in range(size)]

        def forward(self, x):
            return [each(x) for each in self.layers]

    assert growth(lambda size: partial(dotwise.report()(Listed(size)), torch.ones(2, 2))) < 8


@pytest.mark.timed
def test_copying_assigned_modules_takes_linear_time(request):
    def work(size):
        model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(size)))
        request.addfinalizer(dotwise.assign(model, {"*": "high"}).remove)
        return partial(deepcopy, model)

    assert growth(work) < 8
    gc.collect()
