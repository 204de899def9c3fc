"""The programs of `dotwise bench --models` whose sizes are drawn anew for every step.

Each builder takes `small`, which asks for sizes that a CPU runs in seconds.
"""

from itertools import pairwise
from random import Random

import torch
from torch import Tensor, nn
from torch.nn import functional

from dotwise.tools.bench.program import Program

# These are the number of neighbours of each node of the graph, and the number of classes.
NEIGHBOURS, CLASSES = 5, 40


class GraphSage(nn.Module):
    """A network whose layers add a linear map of a node to one of the mean of its sampled neighbours."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        self.own = nn.ModuleList(nn.Linear(*each, bias=False) for each in pairwise(widths))
        self.others = nn.ModuleList(nn.Linear(*each) for each in pairwise(widths))
        self.head = nn.Linear(widths[-1], CLASSES)

    def forward(self, x: Tensor, neighbours: Tensor) -> Tensor:
        for own, others in zip(self.own, self.others, strict=True):
            gathered = x.index_select(0, neighbours.flatten()).view(*neighbours.shape, -1)
            x = functional.relu(own(x) + others(gathered.mean(1)))
        return self.head(x)


def graphsage(small: bool) -> Program:
    """Build GraphSAGE, with a number of nodes that varies by up to a tenth from step to step."""
    nodes, width = (200, 128) if small else (40_000, 512)
    most = nodes * 11 // 10
    features, labels = torch.randn(most, width), torch.randint(CLASSES, (most,))
    neighbours = torch.randint(2**30, (most, NEIGHBOURS))

    def draw(random: Random) -> tuple[Tensor, ...]:
        count = random.randint(2 * nodes - most, most)
        return features[:count], neighbours[:count] % count, labels[:count]

    return Program(
        GraphSage(*[width] * 4),
        draw(Random(0)),
        forward=lambda m, x, edges, _: m(x, edges),
        mode="train",
        loss=lambda logits, *inputs: functional.cross_entropy(logits, inputs[-1]),
        draw=draw,
        steps=1 if small else 16,
    )


def bert(small: bool) -> Program:
    """Build BERT, with batches whose sequences have about one length and up to a tenth of padding."""
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 256}
    config = BertConfig(**sizes, vocab_size=512) if small else BertConfig()
    total, shortest = (64, 8) if small else (12_000, 128)
    tokens, places = torch.randint(config.vocab_size, (total,)), torch.arange(total)

    def draw(random: Random) -> tuple[Tensor, ...]:
        length = random.randint(shortest, 4 * shortest)
        rows = total // length
        ends = length - places[:rows, None] % (length // 10 + 1)
        return tokens[: rows * length].view(rows, length), (places[:length] < ends).long()

    return Program(
        BertForMaskedLM(config),
        draw(Random(0)),
        forward=lambda m, x, mask: m(x, mask).logits,
        mode="train",
        loss=lambda logits, x, _: functional.cross_entropy(logits.flatten(0, 1), x.flatten()),
        draw=draw,
        steps=1 if small else 3,
    )
