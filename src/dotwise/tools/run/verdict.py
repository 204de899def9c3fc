"""The sentences of a report: its verdict, and the notes below its tables. Nothing here imports torch.

A `Kind` is a row of the report: a module, pass, shape and route. Its `Tally` holds its counts, times and
errors. A call is coarse if it errs more than float32. The `steady` rows are those of the program's steps,
without its set-up. A tally's `plain_seconds` are its time without dotwise.

The report's `row_namer` names a row by its module, or else by its line. A check `is_audit` if it also asks
that nothing is coarser than float32. An upcast product is a float32 one of 16-bit values.
"""

from dotwise.numerics.schemes import is_float32
from dotwise.tools.run.ledger import (
    DOTS_UNREAD,
    IS_KERNEL,
    OUT_OF_REACH,
    PYTORCH,
    UPCAST_DTYPE,
    Kind,
    Tally,
    total,
)
from dotwise.tools.run.report import ROUTED, Report, reach
from dotwise.tools.text import count, one_safe_line

WORTHWHILE = 1.05
"""A smaller gain is within the noise of timing a program."""
DTYPES_OF_16_BITS = ("bfloat16", "float16")
MOST_OPERATORS = 8
_LOST = "Some calls may be missing: the temporary folder was cleaned or could not be written during the run."


def verdict(report: Report) -> list[str]:
    """Return the lines that head a report: what to do, the gain, what is coarse, and the check."""
    checked, lost = [_check(report)] * report.request.check, [] if report.complete else [_LOST]
    if not report.rows and not report.coarse:
        return [*checked, *(lost or ["The program multiplied no matrices."])]
    if report.gain is None:
        unmeasured = (
            "Nothing could be made faster: no product ran on a CUDA or ROCm GPU. "
            "The target sm_90 predicts the gain on an H100."
        )
        return [unmeasured, *[_coarse(report)] * bool(report.coarse), *lost, *checked]
    return [_advice(report), *_gains(report), *_upcasts(report), _coarse(report), *lost, *checked]


def _advice(report: Report) -> str:
    """Return the verdict's first sentence, which says whether to use dotwise."""
    own, float32, slow = report.gain or 0, report.gain_over_float32 or 0, report.slow_host_gain
    precision = report.request.precision
    call = f'dotwise.enable("{precision}")' if precision else "dotwise.enable()"
    if own >= WORTHWHILE and slow is not None and slow < WORTHWHILE:
        return "Time it before you use it: the GPU waits for Python here, and on a slow host nothing gains."
    if own >= WORTHWHILE:
        return f"Use it: call {call} at the start of the program."
    if is_float32(precision) and float32 >= WORTHWHILE:
        return (
            f"Use it for accuracy: {call} beats plain float32, but not the TF32 that the program runs in now."
        )
    if is_float32(precision) and float32 > own:
        return "Do not use it: for float32's accuracy, switching PyTorch's TF32 off is as fast."
    return f"Do not use it: {_why_nothing_gains(report)}."


def _why_nothing_gains(report: Report) -> str:
    """Return the cause that accounts for most of the products' time."""

    def cause(kind: Kind) -> str:
        if kind.dtype in DTYPES_OF_16_BITS:
            return "its products are in 16 bits, and already use the tensor cores"
        if kind.why == IS_KERNEL:
            return "its time goes to Triton kernels, which dotwise can make more accurate but not faster"
        if kind.route == OUT_OF_REACH:
            return f"most of its products are out of reach ({one_safe_line(kind.why)})"
        if kind.route == PYTORCH and kind.coarse:
            return "its products run in TF32 already, which dotwise does not beat here"
        if kind.route == PYTORCH:
            return "its products are too small, or bound by memory"
        return "its products take too little of its time, or the GPU waits for Python"

    return next(iter(report.grouped(cause, report.steady)))


def _gains(report: Report) -> list[str]:
    """Return the verdict's sentences on the gain."""
    steps, how = report.steps, "Predicted for" if report.request.target else "Measured on"
    times = f"{duration(steps.seconds)} in place of {duration(steps.plain_seconds)}"
    start = f"{how} {' and '.join(report.gpus)}: the steps run {report.gain:.2f} times as fast as"
    if f"{report.gain:.2f}" == f"{report.gain_over_float32:.2f}":
        lines = [f"{start} in plain float32, {times}."]
    else:
        lines = [
            f"{start} under the program's own settings, which allow TF32, {times}.",
            f"That is about {report.gain_over_float32:.2f} times as fast as plain float32.",
        ]
    lines[-1] += f" TF32 mode would be about {report.tf32_gain:.2f} times as fast as float32."
    if not report.request.target:
        return lines
    slow = report.slow_host_gain or 0
    if abs(slow / (report.gain or 1) - 1) > WORTHWHILE - 1:
        lines.append(f"On a host half as fast, the first figure would be {slow:.2f}.")
    unseen = "A prediction does not see compiled code, other threads or the loading of data."
    return [*lines, " ".join([unseen, *report.unseen])]


def _upcasts(report: Report) -> list[str]:
    """Return the advice for products of 16-bit values that were made float32, if there are any."""
    if not (found := report.grouped(lambda kind: kind.dtype, report.steady).get(UPCAST_DTYPE)):
        return []
    return [
        f"Products with {report.of_time(found):.0%} of the time are of 16-bit values that were made float32. "
        "dotwise.linear(x, weight, out_dtype=torch.float32) would spare those copies. "
        f"On the 16-bit tensors, torch.mm(a, b, out_dtype=torch.float32) would be about "
        f"{found.seconds / (found.narrow_seconds or 1):.1f} times as fast as dotwise, with a larger error."
    ]


def _coarse(report: Report) -> str:
    """Return the verdict's sentence on what is coarser than float32."""
    if not report.coarse:
        doubt = DOTS_UNREAD in report.unseen
        return (
            f"Nothing that was seen is coarser than float32. {DOTS_UNREAD}"
            if doubt
            else "Nothing is coarser than float32."
        )
    what = ", ".join(dict.fromkeys(kind.coarse or "" for kind in report.coarse))
    line = f"Still coarser than float32, as listed below: {what}."
    if report.unasked:
        error = f", with errors up to {report.unasked.error:.1e}" if report.unasked.checked else ""
        line += f" PyTorch runs convolutions at TF32's precision by default{error}."
    return line


def _check(report: Report) -> str:
    """Return the verdict's sentence on the outcome of `--check`."""
    if report.failures:
        name = report.row_namer(short=False)
        places = dict.fromkeys(f"{kind.shape} in {one_safe_line(name(kind))}" for kind in report.failures)
        return f"FAILED: outside the error bound at {', '.join(places)}."
    if report.whole.unchecked or not report.complete or (report.is_audit and DOTS_UNREAD in report.unseen):
        return "FAILED: some of the calls could not be checked."
    if report.is_audit and report.coarse:
        return "FAILED: 'highest' was asked for, and something is coarser than float32."
    if checked := report.whole.checked:
        calls = "calls" if report.unasked else "routed calls"
        return (
            f"Checked against float64: {checked} of the {calls}, all within the bound. Errors are normwise."
        )
    if report.check == "passed":
        return "Checked: nothing is coarser than float32. No call was routed here, to compare with float64."
    if ROUTED in report.grouped(reach) and not report.request.target:
        return "FAILED: no routed call had a finite result to check."
    return "FAILED: no call was routed here, so none was checked. On a CPU, name a scheme as the precision."


def notes(report: Report) -> list[str]:
    """Return the lines that follow the table: the shares of the work, the other work, and the set-up."""
    if not report.steady:
        return []
    found, others = report.grouped(reach, report.steady), total(report.others.values())
    parts = [found.get(each, Tally()) for each in (ROUTED, PYTORCH, OUT_OF_REACH)]
    lines = [f"{report.processes} processes are taken together."] * (report.processes > 1)
    lines += [
        "Of the FLOPs, {:.0%} were routed, {:.0%} left to PyTorch and {:.0%} out of reach.".format(
            *map(report.of_flops, parts)
        ),
        "Of the time, {:.0%} was routed, {:.0%} left to PyTorch, {:.0%} out of reach and {:.0%} other "
        "work.".format(*map(report.of_time, [*parts, others])),
    ]
    shares = ((name or "unnamed operators", report.of_time(x)) for name, x in report.others.items())
    named = [each for each in shares if each[1] >= 0.001]
    if named:
        lines.append(
            f"Other work: {', '.join(f'{one_safe_line(x)} {y:.1%}' for x, y in named[:MOST_OPERATORS])}."
        )
    return [*lines, *_setup(report)]


def _setup(report: Report) -> list[str]:
    """Return the note on the time that is left out as set-up, if there is any."""
    setup, seconds = report.setup, report.setup_seconds
    if not (setup.calls or seconds):
        return []
    line = f"Set-up is left out of these figures: {duration(seconds)} for work that happens once"
    rows = {kind: tally for kind, tally in report.rows.items() if kind.setup}
    places = [one_safe_line(each) for each in report.grouped(report.row_namer(short=True), rows)]
    where = f", with {count(setup.calls, 'call')}, most of all in {', '.join(places[:3])}" * bool(places)
    return [f"{line}{where}."]


def duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"
