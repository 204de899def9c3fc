"""A stand-in for a GPU that loads compiled kernels, and keeps a list of those that are launched."""

import re
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

import torch
import triton
from triton.compiler import compiler
from triton.runtime.errors import OutOfResources

from dotwise.emulate.machine import standing_in
from dotwise.hardware import TARGETS

LOADED = {}
"""The name of each loaded function, which outlasts the stand-in as Triton's own caches do."""


class Card:
    def __init__(self):
        self.launches = []
        """The metadata of each launched kernel."""
        self.refuses = lambda binary: False

    def launcher(self, source, metadata):
        def launch(x, y, z, stream, function, packed, *rest):
            assert LOADED[function] == metadata.name
            assert packed[:3] == (metadata.num_warps, metadata.num_ctas, metadata.shared)
            CARDS[-1].launches.append(metadata)

        return launch

    def load_binary(self, name, binary, shared, device):
        if self.refuses(binary):
            raise OutOfResources(1024, 512, "tensor memory")
        LOADED[function := len(LOADED) + 1] = name
        return object(), function, 0, 0, 1024

    @property
    def last(self):
        """The types that the last launched kernel multiplies on tensor cores."""
        return multiplied(self.launches[-1])


CARDS = []


def multiplied(metadata):
    files = triton.runtime.cache.get_cache_manager(metadata.hash).get_group(f"{metadata.name}.json")
    with open(files[f"{metadata.name}.ptx"], encoding="utf-8") as file:
        return set(re.findall(r"mma\S*?\.f32\.(tf32|bf16|f16)", file.read()))


@contextmanager
def card(target="sm_90", shared_memory=None):
    with standing_in(TARGETS[target]), ExitStack() as stack:
        driver, found = triton.runtime.driver.active, Card()
        driver.launcher_cls, driver.load_binary = found.launcher, found.load_binary
        limit = shared_memory or TARGETS[target].shared_memory
        stack.enter_context(patch.object(compiler, "max_shared_mem", lambda device: limit))
        # A kernel may outlast the stand-in, and has no module to unload.
        compiler.CompiledKernel.__del__ = lambda _: None
        CARDS.append(found)
        yield found


@contextmanager
def inductor_on(target="sm_90"):
    """Let torch.compile build and launch Triton kernels for the stand-in, on CPU tensors."""
    from torch._dynamo import device_interface
    from torch._inductor import config
    from torch._inductor.runtime import hints, triton_helpers, triton_heuristics

    properties = hints.DeviceProperties("cuda", 0, 4, 90, 9, 65536, 2048, warp_size=32)
    stand_ins = [
        patch.object(hints.DeviceProperties, "create", lambda device: properties),
        patch.object(triton_helpers, "set_driver_to_gpu", lambda: None),
        patch.object(triton_helpers, "set_driver_to_cpu", lambda: None),
        patch.object(device_interface, "DeviceGuard", lambda *_: nullcontext()),
        patch.object(device_interface.CudaInterface, "synchronize", lambda *_: None),
        patch.object(triton_heuristics.StaticTritonCompileResult, "can_statically_launch", lambda *_: None),
        config.patch(
            compile_threads=1, force_disable_caches=False, fx_graph_cache=False, cpu_backend="triton"
        ),
        patch("torch.utils._triton.has_triton", lambda **_: True),
    ]
    with card(target) as found, ExitStack() as stack:
        for each in stand_ins:
            stack.enter_context(each)
        torch.compiler.reset()
        yield found
