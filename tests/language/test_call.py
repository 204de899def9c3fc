"""A wrong call is an error that says what to write, from the compiler and from the interpreter."""

import pytest
import torch

from tests.language import compiling
from tests.language.mistakes import mistaken
from tests.support import DEVICE

pytestmark = pytest.mark.oldest_triton

ADVICE = (
    'write one of "highest", "high", "medium", "ieee", "tf32", "tf32rn", "tf32x3", "bf16x3", "bf16x6", '
    "or a tl.constexpr parameter that is given dotwise.current_level()"
)
MESSAGES = {
    "none": f"needs a precision, not None: {ADVICE}",
    "flag": f"needs a precision, not False: {ADVICE}",
    "missing": "input_precision",
    "acc third": "pass an accumulator as acc=",
    "TF32": f"'TF32' is unknown: {ADVICE}",
    "fp16x3": f"'fp16x3' is only for dotwise.matmul: {ADVICE}",
    "shapes": "not a fp32 tensor of shape [16, 16] and a fp32 tensor of shape [8, 16]",
    "vector": "takes tiles [M, K] and [K, N]",
    "int8 and float": "not int8 and fp32",
    "int32": "not int32 and int32",
    "acc shape": "acc must have the result's shape, [16, 16], but is 0.0",
    "acc type": "sums in fp32, so acc cannot be fp64",
    "out_dtype": "gives fp32 or fp16 or bf16, so out_dtype cannot be",
    "int8 out_dtype": "a dot of int8 gives int32",
}


@pytest.mark.parametrize("mistake", MESSAGES)
def test_the_compiler_says_what_to_write(compiler, mistake):
    arguments = ("sm_90", "tests.language.mistakes.mistaken", {"out": "fp32"}, {"MISTAKE": mistake})
    assert MESSAGES[mistake] in compiler(compiling.refusal, compiling.compile_function, *arguments)


@pytest.mark.parametrize("mistake", MESSAGES)
def test_a_launch_says_the_same(mistake):
    assert MESSAGES[mistake] in compiling.refusal(mistaken[1,], torch.empty(1, device=DEVICE), mistake)
