"""What torch.compile has stored without the drop-in is not used with it, nor the other way round."""

import os
import subprocess
import sys

import pytest
import torch

import dotwise

TUNING = """
import sys, torch, dotwise
if sys.argv[1] == "before":
    import torch._inductor.codecache
dotwise.enable("fp16x3")
assert ("torch._inductor.codecache" in sys.modules) == (sys.argv[1] == "before")
from torch._inductor.codecache import PersistentCache

class Choice:
    hash_key = lambda self: "extern"

def tuned(seconds, choice=Choice()):
    return PersistentCache().lookup([choice], "mm", "shapes", lambda _: {choice: seconds})[choice]

found = [tuned(1)]
dotwise.disable()
found += tuned(4), tuned(5)
dotwise.enable("fp16x3")
print(*found, tuned(2))
"""


@pytest.mark.parametrize("imported", ["before", "after"])
def test_max_autotune_times_its_choices_with_it_and_without(tmp_path, imported):
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", TUNING, imported], env=environment, text=True)
    assert output.split() == ["1", "4", "4", "1"]


def test_each_choice_of_operators_has_graphs_of_its_own():
    before, tags = torch.compiler.config.cache_key_tag, set()
    for ops in (["matmul"], ["attention"], None):
        with dotwise.enabled("fp16x3", ops=ops):
            tags.add(torch.compiler.config.cache_key_tag)
    assert (len(tags - {before}), torch.compiler.config.cache_key_tag) == (3, before)
