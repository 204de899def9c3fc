import pytest
import torch

from tests.first_rule import Case, check, randn


def layer_of(name, gates, steps, batch, units):
    def run(x, state, *weights):
        states = (state, state) if name == "lstm" else state
        return getattr(torch, name)(x, states, weights, True, 1, 0.0, True, False, False)[0]

    def draw():
        shapes = *[(gates * units, units)] * 2, *[(gates * units,)] * 2
        return [randn(steps, batch, units), randn(1, batch, units), *(randn(*x) / units**0.5 for x in shapes)]

    return Case(run, draw, spoiled=(0, 1, 3))


CASES = {"GRU": layer_of("gru", 3, 96, 64, 512), "LSTM": layer_of("lstm", 4, 24, 256, 768)}


# Dynamo leaves recurrent layers out of its graphs.
@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "way"), [("GRU", "eager"), ("GRU", "traced"), ("GRU", "graph"), ("LSTM", "eager")]
)
def test_a_recurrent_layer_is_never_less_right_than_pytorch(fast, name, way):
    check(CASES[name], way)
