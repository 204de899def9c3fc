"""A call of attention as numbers."""

from math import gcd, prod
from typing import Literal, NamedTuple

from dotwise.runtime.shapes import round_up

VECTOR_BYTES = 16
"""The widest load of one thread."""

LOG_PITCH = 32
"""Each head's log-sum-exp is padded to a multiple of this, as PyTorch's is."""
BIAS_PITCH = 16
"""Each row of a bias's gradient is padded to a multiple of this."""

MaskKind = Literal["boolean", "bias"]


class Problem(NamedTuple):
    """The sizes and options of one pass of attention, which are all that routing looks at."""

    batch: tuple[int, ...]
    """The sizes of two batch dimensions, of the key heads, and of the query heads that share each key
    head."""
    queries: int
    keys: int
    key_size: int
    value_size: int
    causal: bool = False
    mask: MaskKind | None = None
    dropout: float = 0.0
    bias_grad: bool = False
    """Whether a backward pass gives the bias's gradient."""

    @property
    def heads(self) -> int:
        return prod(self.batch)

    @property
    def key_heads(self) -> int:
        return prod(self.batch[:-1])

    @property
    def pitch(self) -> int:
        return round_up(self.queries, LOG_PITCH)

    @property
    def bias_pitch(self) -> int:
        return round_up(self.keys, BIAS_PITCH)

    @property
    def scores(self) -> float:
        """Return the number of visible scores. A causal mask counts as a straight cut along the diagonal."""
        if not self.causal:
            return self.heads * self.queries * self.keys
        side = min(self.queries, self.keys)
        return self.heads * side * (self.queries - side / 2)

    def flops(self, backward: bool) -> float:
        """Return the FLOPs of two products forward, or backward of four and of the scores again."""
        sizes = 3 * self.key_size + 2 * self.value_size if backward else self.key_size + self.value_size
        return 2 * self.scores * sizes


class Layout(NamedTuple):
    """The strides of a call's tensors: one for each of the batch's four dimensions, and one for tokens."""

    query: tuple[int, ...]
    key: tuple[int, ...]
    value: tuple[int, ...]
    mask: tuple[int, ...]
    """The mask's strides, with one more for keys."""
    mask_reading: Literal["vectors", "adjacent", "strided"]
    """Whether a row of the mask is read in aligned vectors, value by value, or with a stride."""
    tokens_first: bool
    """Whether the results have each token's heads side by side."""
    out: tuple[int, ...] = ()
    grad: tuple[int, ...] = ()
    """The fields `out` and `grad` hold the strides of the output and its gradient, in a backward pass."""


def vector_of(size: int) -> int:
    """Return how many float32 channels of a head this large are read at once. They divide every stride."""
    return gcd(size, VECTOR_BYTES // 4)
