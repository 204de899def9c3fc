"""The drop-in, which puts dotwise in place of the kernels behind PyTorch's own operators, and `assign`.

PyTorch frees a removed kernel under a running call, so `slots.py` removes a hook only while all other threads
wait. Autograd's threads enter no `enabled` block, so they follow the main thread. A hook lies below autograd
and never sees its node, so `runtime/history.py` finds a forward pass's precision by the numbers of its nodes.

Under `assign`, a module's hooks open a **region** in their thread, which the drop-in's kernels look up. When
the module returns, the autograd nodes that it made are tagged with the region, so a backward pass finds it in
any thread. A product's own node is tagged even if it never reaches the module's output, or is made in a
backward pass. A checkpoint's second run gets the region of its first.

Inside `torch.compile`, `enabled` and a module's hooks leave two marks in the graph. The products between them
are recorded as `dotwise::matmul`, and rewrite their backward pass too. PyTorch does not guard compiled code
against new hooks by default, so the first `assign` switches that on.

Dtypes are decided above autograd, where no hook of the drop-in lies. So under autocast or in 16 bits a
module's hooks also enter a `__torch_function__` mode of `casts.py`, which widens its products. Hooks on the
model itself enter a second mode, which acts only on calls that PyTorch would refuse. A compiled backward pass
is traced under the forward pass's autocast, so a widened product's nodes switch that off.

A model that is pickled whole stores `restore` of `assignment.py` and of `boundaries.py`, with a version
number, and the names of the two hooks.
"""
