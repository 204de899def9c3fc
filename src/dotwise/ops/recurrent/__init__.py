"""LSTM, GRU and RNN layers. A call is met above autograd, with all of its layers.

Whatever does not depend on the step before is one large product: the input's share of the gates, and each
weight's gradient. One of two kernels runs all the steps of a layer:

- `kernels/steps.py` takes most layers, tile by tile. Its product is the streamed kernel's loop and guard. It
  splits the state in registers, so a first state or a gradient of any size needs no case of its own.
- `kernels/resident.py` takes up to 128 units with no projection. A program runs one sequence by FMA, with the
  weight in its registers.

`reference.py` has the same steps in PyTorch operations, for a CPU, for second derivatives and for the judge.

These are the limits on an H200:

- A step by tiles takes at least 4 µs, for its two waits. The resident kernel takes 0.6 to 1 µs up to 64
  units.
- An LSTM of 128 units fills an SM's registers, and spills. Its steps take 1.9 µs forward and 2.6 backward,
  about as long as cuDNN's. With sixteen warps in place of eight, they take twice as long.
- Large steps run at 55 to 85 TFLOP/s, since each tile splits the state again and reads its operands from L2.
  Tiles from 16x32 to 128x128, two to four stages, wider cells and a quicker division each change a step by
  under a tenth.
"""
