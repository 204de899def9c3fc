"""`dotwise run` and `dotwise.report`: an unchanged program under the drop-in, and what became of its calls.

A `sitecustomize` module, in `tools/startup/`, reaches every process of the program. For a report, each keeps
its counts in a file that is right at every moment, and the command waits outside and merges them. So the
program gets no signal handler, and may end in any way. A **witness** process in the same group tells the
command whether a signal went to the whole job, so that it passes on only those that the program has not had.
`dotwise.report` uses the same recorders, with the counts in memory. Modules are read from Python's stack.

A prediction is a dispatch mode, which sees every operator. It plays a queue of kernels for each way to run
the program: with dotwise, with the program's flags, in float32, in TF32, and on a slow host.

- Our operators take the estimates that choose their routes, and the host's time for each new shape. Float32
  operands count with all their products, though the device may skip some.
- Autocast gives 16-bit products, also where this device ignores it. On "meta", groups count as equal.
- FlexAttention takes rough rates of the GPU's kernels.
- A Triton kernel is charged for the bytes of its tensors. It is interpreted on the CPU, which is slow, and
  only compiled for "meta". Any other operator is charged for its bytes and its launch.

A measurement slows the host, so the GPU would wait inside its timings. Before a sampled call it therefore
queues a kernel that only spins. The host is timed apart, and a step takes the longer of the two. The first,
second, fourth and so on of a row's routed calls are sampled. PyTorch's time under other flags than the
program's is estimated from those.

In the table, causal attention counts half its FLOPs, and compiled code counts as the module that was
compiled. Past 30 rows, like layers share one, as `h.*.mlp`, and then all their shapes do. All that is in
bfloat16 shares one row, and rows under 0.05% of the time are left out.
"""
