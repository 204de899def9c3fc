"""Write the tables of the README and of docs/performance.md from docs/measurements.json.

    python scripts/doc_tables.py             # the tables and the plots
    python scripts/doc_tables.py --measure   # first run each of that file's benchmarks on this GPU

A table stands between `<!-- table: NAME -->` and `<!-- end -->`.
"""

import argparse
import json
import re
import subprocess
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import geometric_mean

ROOT = Path(__file__).resolve().parents[1]
MEASUREMENTS, VERSION = ROOT / "docs" / "measurements.json", 1
PAGES = (ROOT / "README.md", ROOT / "docs" / "performance.md")

FLOAT32, TF32, OURS = "PyTorch float32", "PyTorch TF32", "dotwise"
LESSER = ("pairformer", "newton-schulz", "cdist", "decoding")
"""Programs that follow the transformers, the convolutional networks and the Gaussian process."""
DATA = {
    "positive": "positive",
    "softmax": "A's rows are a sharp softmax",
    "zero-rows": "half of A's rows are zero",
    "one-hot": "A's rows are one-hot",
    "heavy-tails": "heavy tails (log-normal, sigma 4)",
    "hostile": "hostile: `(A D) @ (D⁻¹ B)`, D from 2^-40 to 2^40",
    "softmax-sparse": "a sharp softmax against a B that is 99% zeros",
}


def read_runs() -> dict[str, dict]:
    stored = json.loads(MEASUREMENTS.read_bytes())
    if stored["version"] != VERSION:
        sys.exit(f"{MEASUREMENTS} has version {stored['version']}, and this script reads {VERSION}")
    return stored["runs"]


def write_runs(runs: dict[str, dict]) -> None:
    """A line for each run, so that a change shows which were measured again."""
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(run)}" for name, run in runs.items())
    MEASUREMENTS.write_text(f'{{"version": {VERSION}, "runs": {{\n{lines}\n}}}}\n', encoding="utf-8")


def report_of(runs: dict[str, dict], name: str) -> dict:
    """That of a run. "programs" gathers the whole programs of all."""
    if name != "programs":
        return runs[name]["report"]
    reports = [run["report"] for run in runs.values() if run["report"]["models"]]
    if len(cards := {each["device"] for each in reports}) > 1:
        sys.exit(f"one table cannot hold the programs of {' and '.join(sorted(cards))}")
    # The Pairformer block would stand there twice.
    models = [x for each in reports for x in each["models"] if x["name"] != "pairformer-training"]
    return reports[0] | {"cases": [], "models": sorted(models, key=lambda x: x["name"] in LESSER)}


def figure(case: dict, contender: str, field: str) -> float:
    return next(each[field] for each in case["figures"] if each["name"] == contender)


def error(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}".replace("e-0", "e-") if value else "0"


def pairs(report: dict) -> Iterable[tuple[dict, dict]]:
    """Each shape in its two layouts."""
    return zip(report["cases"][::2], report["cases"][1::2], strict=True)


def shape(case: dict) -> str:
    *batch, m, n, k = case["name"].split()[0].split("x")
    return f"{batch[0]} batches of {m}x{n}x{k}" if batch else f"{m}x{n}x{k}"


def cell(cases: Iterable, spell: Callable[..., str]) -> str:
    return ", ".join(map(spell, cases))


def table(heading: str, rows: Iterable[Iterable[object]]) -> str:
    lines = [f"| {heading} |", "|---|" + "--:|" * heading.count("|")]
    return "\n".join([*lines, *(f"| {' | '.join(map(str, row))} |" for row in rows)])


def products(report: dict, name: Callable[[dict], str] = shape, first: str = "M x N x K") -> str:
    def speedups(pair: tuple[dict, dict], contender: str) -> str:
        return ", ".join(f"{figure(each, contender, 'speedup'):.2f}" for each in pair)

    def reached(pair: tuple[dict, dict]) -> str:
        return ", ".join(f"{x['floor_microseconds'] / figure(x, OURS, 'microseconds'):.0%}" for x in pair)

    rows = [
        [name(pair[0]), f"**{speedups(pair, OURS)}**", speedups(pair, TF32), reached(pair)]
        + [error(figure(pair[0], each, "error")) for each in (OURS, FLOAT32, TF32)]
        for pair in pairs(report)
    ]
    return table(f"{first} | speed-up | TF32's | of the limit | error | float32's | TF32's", rows)


def workload(report: dict) -> str:
    def means(contender: str) -> str:
        layouts = zip(*pairs(report), strict=True)
        return ", ".join(
            f"{geometric_mean(figure(x, contender, 'speedup') for x in each):.2f}" for each in layouts
        )

    return f"{products(report)}\n| geometric mean | **{means(OURS)}** | {means(TF32)} | | | | |"


def rivals(report: dict) -> str:
    pair = next(each for each in pairs(report) if shape(each[0]) == "4096x4096x4096")
    rows = (
        [each["name"], *(f"{figure(x, each['name'], 'tflops'):.0f}" for x in pair), error(each["error"])]
        for each in pair[0]["figures"]
    )
    return table("4096x4096x4096 | TFLOP/s, `a @ b` | `a @ b.T` | error", rows)


def high(report: dict) -> str:
    rows = (
        [
            shape(pair[0]),
            ", ".join(f"{figure(x, OURS, 'speedup') / figure(x, TF32, 'speedup'):.2f}" for x in pair),
        ]
        + [error(figure(pair[0], each, "error")) for each in (OURS, TF32)]
        for pair in pairs(report)
        if pair[0]["route"] != "torch"
    )
    return table("M x N x K | speed-up over TF32 | error | TF32's", rows)


def small(report: dict) -> str:
    rows = (
        [shape(case), "PyTorch" if case["route"] == "torch" else f"`{case['route']}`"]
        + [f"{figure(case, each, 'microseconds'):.0f}" for each in (OURS, FLOAT32, TF32)]
        for case, _ in pairs(report)
    )
    return table("M x N x K | route | dotwise, µs | float32, µs | TF32, µs", rows)


def attention(report: dict) -> str:
    """Each shape has two cases, forward and backward."""

    def micros(case: dict, contender: str = OURS) -> float:
        return figure(case, contender, "microseconds")

    peers = "PyTorch fused", "PyTorch unfused"
    products = 3 if report["cases"][0]["route"] == "fp16x3" else 1
    rows = (
        [
            pair[0]["name"].removesuffix(" forward").replace(" ", ", "),
            "**" + cell(pair, lambda x: f"{min(micros(x, each) for each in peers) / micros(x):.2f}") + "**",
            cell(pair, lambda x: f"{micros(x):.0f}"),
            cell(pair, lambda x: f"{products * micros(x, 'PyTorch float16') / micros(x):.0%}"),
            cell(pair, lambda x: f"{x['floor_microseconds'] / micros(x):.0%}"),
            cell(pair, lambda x: error(figure(x, OURS, "error"))),
            cell(pair, lambda x: error(min(figure(x, each, "error") for each in peers))),
        ]
        for pair in pairs(report)
    )
    return table(
        "heads x length x size | speed-up | µs | of float16's | of the limit | error | PyTorch's", rows
    )


def convolutions(report: dict) -> str:
    """The suite has every layer's forward pass, then the input's gradients, and then the weight's."""
    peer, other = "cuDNN float32", "cuDNN TF32"
    if any(case["route"] == "fp16x1" for case in report["cases"]):
        peer, other = other, peer

    def gain(case: dict, contender: str = OURS) -> float:
        return figure(case, peer, "microseconds") / figure(case, contender, "microseconds")

    count = len(report["cases"]) // 3
    passes = [report["cases"][count * i : count * (i + 1)] for i in range(3)]
    rows = [
        [
            layer[0]["name"].split()[0],
            cell(layer, lambda x: f"**{gain(x):.2f}**" if x["route"] != "torch" else f"({gain(x):.2f})"),
            cell(layer, lambda x: f"{gain(x, other):.2f}"),
            cell(layer, lambda x: f"{figure(x, OURS, 'tflops'):.0f}"),
            cell(layer, lambda x: error(figure(x, OURS, "error"))),
            cell(layer, lambda x: error(figure(x, peer, "error"))),
        ]
        for layer in zip(*passes, strict=True)
    ]
    means = (
        cell(passes, lambda cases, who=who: f"{geometric_mean(gain(x, who) for x in cases):.2f}")
        for who in (OURS, other)
    )
    rows.append(["geometric mean", *means, "", "", ""])
    heading = f"batch x channels x image | speed-up | {other}'s | TFLOP/s | error | {peer}'s"
    return table(heading, rows)


def factorisations(report: dict) -> str:
    """The worst over the condition numbers, at each size."""
    peer = "PyTorch's faster backend"
    calls: dict[str, dict[str, list[dict]]] = {}
    for case in report["cases"]:
        call, data = case["name"].split(", ")
        name, size = call.rsplit(" ", 1)
        name += "" if data.startswith("condition") else f", {data}"
        calls.setdefault(name, {}).setdefault(size, []).append(case)

    def slowest(cases: list[dict]) -> str:
        case = min(cases, key=lambda x: figure(x, OURS, "speedup"))
        return f"**{figure(case, OURS, 'speedup'):.2f}** in {figure(case, OURS, 'microseconds') / 1e3:.3g} ms"

    def residuals(groups: Iterable[list[dict]]) -> str:
        shares = [figure(x, OURS, "error") / figure(x, peer, "error") for cases in groups for x in cases]
        return " to ".join(dict.fromkeys(f"{end(shares):.2f}" for end in (min, max)))

    sizes = list(calls["Cholesky"])
    rows = (
        [name, *(slowest(found[x]) if x in found else "" for x in sizes), residuals(found.values())]
        for name, found in calls.items()
    )
    return table(f"speed-up, at so many rows | {' | '.join(sizes)} | residual, over PyTorch's", rows)


def models(report: dict) -> str:
    def each_mode(model: dict, field: str, spell: Callable[[float], str]) -> str:
        return " / ".join(filter(None, (spell(figure(model, each, field)) for each in (FLOAT32, TF32, OURS))))

    rows = (
        [
            model["title"],
            each_mode(model, "milliseconds", "{:.3g}".format),
            each_mode(model, "speedup", "{:.2f}".format),
            f"{(figure(model, OURS, 'peak_bytes') - figure(model, FLOAT32, 'peak_bytes')) / 2**20:+.0f}",
            *(each_mode(model, field, error) for field in ("output_error", "gradient_error")),
        ]
        for model in report["models"]
    )
    return table("program | step, ms | speed-up | extra peak, MiB | error of outputs | of gradients", rows)


def headline(report: dict) -> str:
    card = report["device"].split()[1]
    rows = (
        [model["title"], f"**{figure(model, OURS, 'speedup'):.2f}**", f"{figure(model, TF32, 'speedup'):.2f}"]
        + [error(figure(model, each, "output_error")) for each in (OURS, FLOAT32, TF32)]
        for model in report["models"]
    )
    return table(
        f"unchanged, on an {card} | speed-up over float32 | TF32's | error | float32's | TF32's", rows
    )


TABLES: dict[str, tuple[str, Callable[[dict], str]]] = {
    "headline": ("programs", headline),
    "models": ("models", models),
    "attention": ("attention", attention),
    "attention_high": ("attention high", attention),
    "convolution": ("convolution", convolutions),
    "convolution_high": ("convolution high", convolutions),
    "convolution_models": ("convolution models", models),
    "linalg": ("linalg", factorisations),
    "linalg_models": ("linalg", models),
    "square": ("square", products),
    "rivals": ("square", rivals),
    "workload": ("workload", workload),
    "long": ("long", products),
    "symmetric": ("symmetric", products),
    "complex": ("complex", products),
    "high": ("high", high),
    "data": ("data", lambda report: products(report, lambda case: DATA[case["name"].split()[1]], "data")),
    "small": ("small", small),
}
"""The run that each is made from, and how."""


def filled(page: Path, runs: dict[str, dict]) -> str:
    def fill(found: re.Match) -> str:
        run, make = TABLES[found[1]]
        return f"<!-- table: {found[1]} -->\n{make(report_of(runs, run))}\n<!-- end -->"

    return re.sub(
        r"<!-- table: (\w+) -->.*?<!-- end -->", fill, page.read_text(encoding="utf-8"), flags=re.DOTALL
    )


def draw(report: dict, name: str) -> None:
    from dotwise.tools.bench import plot
    from dotwise.tools.bench.measure import Figures, Result
    from dotwise.tools.bench.report import Report
    from dotwise.tools.bench.steps import ModelResult, StepFigures

    def revived(key: str, whole: type, part: type) -> list:
        return [whole(**each | {"figures": [part(**x) for x in each["figures"]]}) for each in report[key]]

    cases, models = revived("cases", Result, Figures), revived("models", ModelResult, StepFigures)
    plot.save(Report(**report | {"cases": cases, "models": models}), ROOT / "docs" / name)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--measure", action="store_true")
    runs = read_runs()
    for run in runs.values() if parser.parse_args().measure else ():
        command = [sys.executable, "-m", "dotwise", "bench", *run["arguments"], "--format", "json"]
        run["report"] = json.loads(
            subprocess.check_output(command), parse_float=lambda x: float(f"{float(x):.5g}")
        )
        write_runs(runs)
    for page in PAGES:
        page.write_text(filled(page, runs), encoding="utf-8")
    draw(report_of(runs, "square"), "h100.png")
    draw(report_of(runs, "programs"), "h100-programs.png")


if __name__ == "__main__":
    main()
