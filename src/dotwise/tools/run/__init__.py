"""`dotwise run` and `dotwise.report`: an unchanged program under the drop-in, and what became of its calls.

A `sitecustomize` module, in `tools/startup/`, reaches every process of the program. For a report, each keeps
its counts in a file that is right at every moment, and the command waits outside and merges them. So the
program gets no signal handler, and may end in any way. A **witness** process in the same group tells the
command whether a signal went to the whole job, so that it passes on only those that the program has not had.
`dotwise.report` uses the same recorders, with the counts in memory. Modules are read from Python's stack.

A prediction is a dispatch mode, which sees every operator. It plays a queue of kernels for each way to run
the program: with dotwise, with the program's flags, in float32, in TF32, and on a slow host.

A measurement slows the host, so the GPU would wait inside its timings. Before a sampled call it therefore
queues a kernel that only spins. The host is timed apart, and a step takes the longer of the two.
"""
