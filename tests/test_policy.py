import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from dotwise import policy
from tests.support import setting


@pytest.mark.parametrize(("level", "on_gpu"), [("highest", "ieee"), ("high", "tf32"), ("medium", "tf32")])
def test_the_old_setter_is_followed(level, on_gpu):
    with setting(level):
        assert policy.torch_setting("cuda") == on_gpu
        assert (policy.torch_setting("cpu") == "bf16") == (level == "medium")


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="PyTorch lacks the new interface")
def test_a_mix_of_old_and_new_setters_is_read_without_raising():
    program = """
import torch, dotwise
from dotwise.policy import torch_setting
x = torch.ones(2, 2)
torch.backends.fp32_precision = "tf32"
print(torch_setting("cuda"))
torch.set_float32_matmul_precision("high")
torch.backends.cuda.matmul.fp32_precision = "ieee"
torch.backends.mkldnn.matmul.fp32_precision = "bf16"
dotwise.matmul(x, x, precision="highest")
print(torch_setting("cuda"), torch_setting("cpu"), dotwise.explain(x, x).precision)
"""
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert output.stdout.split() == ["tf32", "ieee", "bf16", "medium"]


@pytest.mark.parametrize(("hip", "name"), [(None, "sm_90"), ("6.4", "gfx942")])
def test_a_card_is_looked_up_by_its_vendors_name_for_it(monkeypatch, hip, name):
    card = SimpleNamespace(
        name="", major=9, minor=0, gcnArchName="gfx942:sramecc+:xnack-", multi_processor_count=7
    )
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", {torch.device("cuda:3"): card}.get)
    gpu = policy.describe_gpu.__wrapped__(torch.device("cuda:3"))
    assert (gpu.target.name, gpu.processors) == (name, 7)


@pytest.mark.parametrize(
    ("module", "words"), [(None, "none is installed"), (SimpleNamespace(__version__="3.2.0"), "not 3.2.0")]
)
def test_a_missing_or_old_triton_is_named(monkeypatch, module, words):
    monkeypatch.setitem(sys.modules, "triton", module)
    assert words in policy.triton_shortfall.__wrapped__()
