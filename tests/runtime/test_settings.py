"""PyTorch's settings and each vendor's devices, which are mocked."""

import itertools
import subprocess
import sys
import time
import timeit

import pytest
import torch

import dotwise
from dotwise.runtime import settings
from dotwise.runtime.compat import flags
from tests.machines import amd, intel, nvidia
from tests.support import setting


def answers(device):
    with setting("high"):
        precision = dotwise.current_dot_precision(device)
    return dotwise.is_tf32_supported(device), dotwise.has_fast_reduced_precision_fp32_dot(device), precision


@pytest.mark.parametrize(("level", "on_gpu"), [("highest", "ieee"), ("high", "tf32"), ("medium", "tf32")])
def test_the_old_setter_is_followed(level, on_gpu):
    with setting(level):
        for device in ("cuda", "cuda:5", torch.device("cuda"), "sm_75", "gfx942"):
            assert dotwise.torch_fp32_precision(device) == on_gpu
        assert (dotwise.torch_fp32_precision("cpu") == "bf16") == (level == "medium")
        assert dotwise.torch_fp32_precision("xpu") == dotwise.torch_fp32_precision("mps") == "ieee"


def test_after_any_mix_of_old_and_new_setters_the_one_in_force_is_read_and_none_is_written():
    setters = {
        "torch.set_float32_matmul_precision('highest')": "ieee",
        "torch.set_float32_matmul_precision('medium')": "tf32",
        "cuda.allow_tf32 = True": "tf32",
        "cuda.allow_tf32 = False": "ieee",
        "cuda.fp32_precision = 'ieee'": "ieee",
        "cuda.fp32_precision = 'tf32'": "tf32",
        "cuda.fp32_precision = 'none'; torch.backends.fp32_precision = 'tf32'": "tf32",
        "cuda.fp32_precision = 'none'; torch.backends.fp32_precision = 'none'": "ieee",
    }
    mixes = [("cuda.fp32_precision = 'tf32'", *mix) for mix in itertools.product(setters, repeat=3)]
    program = """
import ast, sys, torch, dotwise
cuda, cpu, x = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul, torch.ones(2, 2)
flags = lambda: (cuda.fp32_precision, cpu.fp32_precision, torch.backends.fp32_precision)
for mix in ast.literal_eval(sys.stdin.read()):
    exec(";".join(mix))
    before = flags()
    dotwise.matmul(x, x, precision="highest")
    assert dotwise.torch_fp32_precision("cpu") == before[1].replace("none", "ieee")
    print(dotwise.torch_fp32_precision("cuda"), dotwise.current_dot_precision("sm_90"))
    assert flags() == before
"""
    output = subprocess.check_output([sys.executable, "-c", program], input=repr(mixes), text=True)
    assert output.splitlines() == [f"{setters[mix[-1]]} {setters[mix[-1]]}" for mix in mixes]


def test_a_setting_from_pytorchs_future_allows_nothing_coarser(monkeypatch):
    monkeypatch.setattr(flags, "fp32_precision", lambda *_: "fp4x99")
    assert dotwise.torch_fp32_precision("cuda") == dotwise.current_dot_precision("sm_100") == "ieee"


def test_nine_bfloat16_products_count_as_float32(monkeypatch):
    monkeypatch.setattr(flags, "fp32_precision", lambda *_: "bfx9")
    assert settings.will_do("highest", settings.setting_in_force("cuda", "highest"))


CARDS = {
    "sm_70": (nvidia(7, 0), False, "ieee"),
    "sm_75": (nvidia(7, 5), False, "ieee"),
    "sm_80": (nvidia(8, 0), True, "tf32"),
    "sm_87": (nvidia(8, 7), True, "tf32"),
    "sm_90": (nvidia(9, 0), True, "tf32"),
    "sm_121": (nvidia(12, 1), True, "tf32"),
    "gfx908": (amd("gfx908"), False, "ieee"),
    "gfx90a": (amd("gfx90a:sramecc+:xnack-"), False, "ieee"),
    "gfx941": (amd("gfx941"), True, "bf16x3"),
    "gfx942": (amd("gfx942:sramecc+:xnack-"), True, "tf32"),
    "gfx950": (amd("gfx950"), True, "bf16x3"),
    "gfx1151": (amd("gfx1151"), False, "ieee"),
    "gfx1201": (amd("gfx1201"), False, "ieee"),
    "gfx1999": (amd("gfx1999"), False, "ieee"),
}


@pytest.mark.parametrize("name", CARDS)
def test_a_card_and_its_name_get_the_same_answers(machine, name):
    card, supported, precision = CARDS[name]
    machine(cuda=[card])
    for device in (name, None, 0, "cuda", "cuda:0", torch.device("cuda")):
        assert answers(device) == (supported, supported, precision)
        with setting("highest"):
            assert dotwise.current_dot_precision(device) == "ieee"


@pytest.mark.parametrize("allowed", [False, True])
def test_an_xpu_follows_its_own_flag_and_its_tensor_cores(machine, allowed):
    machine(xpu=[intel(True), intel(False), intel(True, 8)], xpu_allows_tf32=allowed)
    flag = "tf32" if allowed else "ieee"
    assert dotwise.torch_fp32_precision() == dotwise.torch_fp32_precision("pvc") == flag
    for device in (None, "xpu:0", "xpu:2", "pvc"):
        assert answers(device) == (True, True, flag)
    assert answers("xpu:1") == (False, False, "ieee")


def test_the_answer_is_for_the_device_asked_about_or_else_the_current_one(machine):
    cards = machine(cuda=[nvidia(7, 5), nvidia(9, 0)])
    for cards.current in (0, 1, 0):
        assert [dotwise.is_tf32_supported(device) for device in ("cuda:0", 1)] == [False, True]
        assert answers(None) == answers("cuda") == answers(cards.current)


@pytest.mark.parametrize("cards", [[], [nvidia(9, 0)]])
@pytest.mark.parametrize("device", ["cuda:1", 3, -1, "xpu", "cpu", "meta", "mps"])
def test_no_such_device_has_no_tf32(machine, cards, device):
    machine(cuda=cards)
    assert answers(device) == (False, False, "ieee")


def test_with_no_gpu_the_default_device_is_the_cpu(machine):
    machine()
    assert answers(None) == answers("cuda") == (False, False, "ieee")
    with setting("medium"):
        assert dotwise.torch_fp32_precision() == "bf16"


@pytest.mark.parametrize(
    ("device", "error"), [("cdua", ValueError), ("sm90", ValueError), (1.5, TypeError), ([0], TypeError)]
)
def test_what_is_not_a_device_is_named_with_what_would_be(device, error):
    with pytest.raises(error, match=r"unknown device .*'cuda:1'.*gfx942"):
        dotwise.current_dot_precision(device)
    assert dotwise.torch_fp32_precision(device) == "ieee"


@pytest.mark.parametrize("level", ["highest", "high"])
@pytest.mark.parametrize("device", [None, torch.device("cuda:1"), "sm_90"], ids=str)
@pytest.mark.timed
def test_a_call_takes_under_2_microseconds(machine, level, device):
    """A shared host runs slowly for seconds on end, so calls are timed until such a spell must be over."""
    machine(cuda=[nvidia(9, 0)] * 2)
    timer, deadline = timeit.Timer(lambda: dotwise.current_dot_precision(device)), time.monotonic() + 30
    with setting(level):
        while (seconds := min(timer.repeat(number=100, repeat=200)) / 100) >= 2e-6:
            assert time.monotonic() < deadline, f"a call took {seconds * 1e6:.2f} microseconds"


def test_torch_compile_traces_it_and_follows_a_change_of_the_setting():
    def scaled(x):
        on_cpu = (
            dotwise.current_dot_precision(x.device),
            dotwise.has_fast_reduced_precision_fp32_dot(x.device),
        )
        known = dotwise.is_tf32_supported("sm_90") and on_cpu == ("ieee", False)
        return x * known * len(dotwise.current_dot_precision("gfx950")), dotwise.torch_fp32_precision("cuda")

    compiled = torch.compile(scaled, backend="eager", fullgraph=True)
    with setting("highest"):
        assert compiled(torch.ones(())) == (len("ieee"), "ieee")
        with setting("high"):
            assert compiled(torch.ones(())) == (len("bf16x3"), "tf32")
