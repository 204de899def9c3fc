import pytest

from dotwise.numerics.schemes import LEVELS, SCHEMES, level_of, lookup


def test_the_vocabulary_is_the_documented_one():
    assert list(LEVELS) == ["highest", "high", "medium"]
    counts = {name: (scheme.pieces, scheme.products) for name, scheme in SCHEMES.items()}
    assert counts == {
        "ieee": (0, 1),
        "tf32": (1, 1),
        "tf32rn": (1, 1),
        "tf32x3": (2, 3),
        "bf16x3": (2, 3),
        "bf16x6": (3, 6),
        "fp16x3": (2, 3),
        "fp16x1": (1, 1),
    }


def test_an_unknown_precision_is_named_beside_what_would_work():
    with pytest.raises(ValueError, match=r"'fp16x4'; use a level \(highest, .*\) or a scheme \(ieee, "):
        lookup("fp16x4")


@pytest.mark.parametrize(
    ("setting", "level"), [("ieee", "highest"), ("tf32", "high"), ("bf16", "medium"), ("bfx9", "highest")]
)
def test_each_setting_of_pytorch_stands_for_a_level(setting, level):
    assert level_of(setting).name == level
