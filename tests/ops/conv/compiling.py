"""What the compiling process is asked about the kernels of convolutions."""

from dotwise.hardware import TARGETS
from dotwise.ops.conv.launches import Job
from tests.ops.conv.support import Layer, plans_for
from tests.ops.gemm.compiling import compiled


def compile_kernel(target, kernel, kind, scheme="fp16x3", plan=0):
    """The last one whose name ends so, of the forward pass or of the weight's gradient."""
    layer = Layer((2, 64, 8, 8), 64)
    problem = layer.problems(layer.draw("meta"))[2 * (kind == "weight")]
    job = Job(problem, plans_for(problem, scheme, TARGETS[target])[plan])
    return compiled(
        target, [x for x in job.launches().steps if x.name.startswith(f"dotwise_conv_{kernel}")][-1]
    )
