"""The routing policy, on an operator whose plans have given times."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dotwise.hardware import TARGETS, Gpu, devices
from dotwise.numerics.schemes import FP16X1, FP16X3, LEVELS, SCHEMES
from dotwise.ops import policy
from dotwise.runtime.fallback import Failure
from dotwise.runtime.machine import Machine

H100 = Machine("cuda:0", devices.usual_card("sm_90"))
WITHOUT_RATES = Machine("cuda:0", Gpu(TARGETS["sm_89"], 128))


class Plan(NamedTuple):
    name: str
    card: float
    host: float = 0.0
    gluon: bool = False
    flaw: str | None = None

    @property
    def kernels(self):
        return frozenset([self.name, "split"])


@dataclass(frozen=True)
class Rules(policy.Rules):
    """PyTorch takes 100 seconds for each pass."""

    is_small: bool = False
    candidates: tuple = (Plan("fast", 10), Plan("slow", 20))
    hard: str | None = None
    soft: str | None = None
    backward: "Rules | None" = None
    falls_to_float64: bool = False

    owner = "toys have"
    schemes = ("fp16x3", "fp16x1")

    def limit(self):
        return self.hard

    def why_level_declines(self, gpu):
        return self.soft

    def plans(self, scheme, gpu, named):
        own = [each for each in self.candidates if each.gluon and gpu.target.has_wgmma]
        return own or [each for each in self.candidates if not each.gluon]

    def why_unusable(self, plan, named):
        return plan.flaw

    def time(self, plan, gpu):
        return policy.Estimate(plan.card, plan.host)

    def baseline_time(self, gpu):
        return 100


def taking(card, host=0.0, **others):
    return Rules(candidates=(Plan("only", card, host),), **others)


def chosen(rules, precision="highest", machine=H100, may_decline=True):
    """Return the name of the plan, or the engine if there is no plan."""
    choice = policy.choose(rules, (LEVELS | SCHEMES)[precision], machine, may_decline)
    return choice.plan.name if choice.plan else choice.engine


def barring(*names):
    return H100._replace(failures=tuple(Failure(frozenset([name]), "is broken") for name in names))


@pytest.mark.parametrize(("seconds", "expected"), [(95, "only"), (96, "torch"), (101, "torch")])
def test_pytorch_keeps_a_call_unless_it_is_a_twentieth_slower_than_both_card_and_host(seconds, expected):
    assert [chosen(taking(*each)) for each in ((seconds, 1), (1, seconds), (seconds,) * 2)] == [expected] * 3


@pytest.mark.parametrize(
    ("forward", "backward", "expected"), [(50, 140, "only"), (50, 141, "torch"), (96, 1, "torch")]
)
def test_a_forward_pass_must_win_alone_and_together_with_its_backward_pass(forward, backward, expected):
    assert chosen(taking(forward, backward=taking(backward))) == expected


def test_a_forward_pass_is_declined_if_its_backward_pass_has_no_kernel():
    assert chosen(taking(1, backward=Rules()), machine=barring("fast", "slow")) == "torch"


def test_the_fastest_plan_wins_and_the_cards_time_breaks_a_tie_on_the_host():
    plans = Plan("waits", 1, 50), Plan("busy", 29, 30), Plan("idle", 9, 30), Plan("long", 31, 1)
    assert chosen(Rules(candidates=plans)) == "idle"


def test_each_level_gets_its_own_scheme():
    schemes = [policy.choose(Rules(), LEVELS[each], H100).scheme for each in ("highest", "high")]
    assert schemes == [FP16X3, FP16X1]


@pytest.mark.parametrize(
    ("rules", "machine", "why", "if_too_coarse", "if_named"),
    [
        (Rules(is_small=True), H100, "PyTorch is done before", "fast", "fast"),
        (taking(1000), H100, "is estimated at", "only", "only"),
        (Rules(soft="too shallow"), H100, "too shallow", "torch", "fast"),
        (Rules(hard="too long"), H100, "too long", "torch", "torch"),
        (Rules(), WITHOUT_RATES, "does not say that splitting pays", "torch", "fast"),
        (Rules(), H100._replace(short_of_memory=True), "did not fit in memory", "torch", "fast"),
        (Rules(), Machine("cpu", None, "there are no kernels"), "no kernels", "torch", "reference"),
        (Rules(candidates=(Plan("odd", 1, flaw="mostly padding"),)), H100, "padding", "torch", "torch"),
    ],
)
def test_each_refusal_has_its_reason_and_holds_only_where_it_must(
    rules, machine, why, if_too_coarse, if_named
):
    choice = policy.choose(rules, LEVELS["highest"], machine)
    assert (choice.engine, why in choice.reason) == ("torch", True)
    assert chosen(rules, "highest", machine, may_decline=False) == if_too_coarse
    assert chosen(rules, "fp16x3", machine) == if_named


def test_a_card_without_rates_takes_the_kernels_where_pytorchs_way_is_known_to_be_slow():
    assert chosen(taking(1000, falls_to_float64=True), machine=WITHOUT_RATES) == "only"
    assert (
        chosen(Rules(falls_to_float64=True), machine=Machine("cuda:0", Gpu(TARGETS["sm_75"], 40))) == "torch"
    )


def test_a_scheme_that_the_operator_lacks_is_declined_by_name():
    reason = policy.choose(Rules(), SCHEMES["bf16x6"], H100).reason
    assert reason == "toys have the schemes fp16x3 and fp16x1, and not 'bf16x6'"


def test_a_flawed_or_barred_plan_gives_way_to_the_next_and_the_reason_names_the_failure():
    assert chosen(Rules(candidates=(Plan("odd", 1, flaw="odd"), Plan("sound", 2)))) == "sound"
    choice = policy.choose(Rules(), LEVELS["highest"], barring("fast"))
    assert (choice.plan.name, choice.reason.endswith("; fast is broken")) == ("slow", True)


def test_portable_kernels_stand_in_only_where_gluon_is_barred_or_absent():
    rules = Rules(candidates=(Plan("gluon", 20, gluon=True), Plan("portable", 10)))
    machines = H100, barring("another"), barring("gluon"), H100._replace(gluon=False)
    assert [chosen(rules, machine=each) for each in machines] == ["gluon", "gluon", "portable", "portable"]


def test_with_every_plan_barred_a_level_declines_and_a_scheme_raises():
    assert chosen(Rules(), machine=barring("split")) == "torch"
    with pytest.raises(RuntimeError, match="'fp16x3' has no kernel that works on cuda:0; split is broken"):
        chosen(Rules(), "fp16x3", barring("split"))


def test_a_remembered_choice_is_not_served_to_other_rules_or_another_machine():
    rules = taking(50)
    calls = (rules, H100), (replace(rules, is_small=True), H100), (rules, barring("only")), (rules, H100)
    assert [chosen(x, machine=y) for x, y in calls] == ["only", "torch", "torch", "only"]


@given(st.integers(1, 2**40), st.integers(0, 300))
def test_a_size_is_rounded_up_by_under_a_sixteenth_and_not_at_all_up_to_the_exact_limit(size, exact):
    rounded = policy.round_size(size, exact)
    assert size <= rounded < size * 17 / 16
    assert policy.round_size(rounded, exact) == rounded
    assert policy.round_size(exact, exact) == exact


def test_an_octave_of_sizes_shares_sixteen_choices():
    assert len({policy.round_size(each) for each in range(4097, 8193)}) == 16
