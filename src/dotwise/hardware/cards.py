"""The card that stands for a target in a prediction: the one whose rates the table gives."""

USUAL_PROCESSORS = {"sm_80": 108, "sm_90": 132, "sm_100": 148}
"""The multiprocessors of an A100, an H100 and a B200."""
