"""The one list of operators."""

from dotwise.ops.attention.operator import ATTENTION
from dotwise.ops.base import Operator
from dotwise.ops.conv.operator import CONVOLUTION
from dotwise.ops.gemm.operator import MATMUL

OPERATORS: list[Operator] = [MATMUL, ATTENTION, CONVOLUTION]
