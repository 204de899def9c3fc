"""Write the tables of docs/performance.md and the README's chart from docs/measurements.json.

    python scripts/doc_tables.py             # the tables and the chart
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
PAGE, CHART = ROOT / "docs" / "performance.md", ROOT / "docs" / "programs.png"

FLOAT32, TF32, OURS = "PyTorch float32", "PyTorch TF32", "dotwise"
CHARTED = {
    "newton-schulz": "Newton-Schulz (Muon)",
    "llama": "Llama-style training*",
    "unet": "3D U-Net training",
    "gaussian-process": "Gaussian process",
    "decoder": "Diffusion decoder",
    "vit": "ViT-B/16 training",
    "cdist": "cdist",
    "gpt2": "GPT-2 medium training",
    "pairformer": "Pairformer block",
    "resnet": "ResNet-34 training",
    "experts": "Mixture of experts",
    "mobilenet": "MobileNetV2, batch 1",
}
CHART_NOTE = "* against PyTorch 2.11's unfused attention; 2.14 fuses it"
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
    """Write a line for each run, so that a change shows which were measured again."""
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(run)}" for name, run in runs.items())
    MEASUREMENTS.write_text(f'{{"version": {VERSION}, "runs": {{\n{lines}\n}}}}\n', encoding="utf-8")


def reports_of(runs: dict[str, dict], table_name: str) -> list[dict]:
    """Return the reports that a table is made from, which must all be of one card."""
    reports = [runs[name]["report"] for name in TABLES[table_name][1]]
    if len(cards := {each["device"] for each in reports}) > 1:
        sys.exit(f"the table {table_name!r} cannot hold figures of {' and '.join(sorted(cards))}")
    return reports


def figure(case: dict, contender: str, field: str) -> float:
    return next(each[field] for each in case["figures"] if each["name"] == contender)


def gain(case: dict, baseline: str = FLOAT32, contender: str = OURS) -> float:
    return figure(case, baseline, "microseconds") / figure(case, contender, "microseconds")


def share_of_limit(case: dict) -> str:
    return f"{case['floor_microseconds'] / figure(case, OURS, 'microseconds'):.0%}"


def error(value: float | None) -> str:
    return "" if value is None else f"{value:.1e}".replace("e-0", "e-").removesuffix("e+00") if value else "0"


def pairs(report: dict) -> Iterable[tuple[dict, dict]]:
    """Return each shape's two cases, such as its two layouts."""
    return zip(report["cases"][::2], report["cases"][1::2], strict=True)


def shape(case: dict) -> str:
    *batch, m, n, k = case["name"].split()[0].split("x")
    return f"{batch[0]} batches of {m}x{n}x{k}" if batch else f"{m}x{n}x{k}"


def table(heading: str, rows: Iterable[Iterable[object]]) -> str:
    lines = [f"| {heading} |", "|---|" + "--:|" * heading.count("|")]
    return "\n".join([*lines, *(f"| {' | '.join(map(str, row))} |" for row in rows)])


def product_table(first_heading: str, named: Iterable[tuple[str, tuple[dict, dict]]]) -> str:
    rows = (
        [
            name,
            f"**{gain(plain):.2f}**",
            f"{gain(other):.2f}",
            f"{gain(plain, contender=TF32):.2f}",
            share_of_limit(plain),
        ]
        + [error(figure(plain, each, "error")) for each in (OURS, FLOAT32)]
        for name, (plain, other) in named
    )
    heading = "speed-up of `a @ b` | of `a @ b.T` | TF32's | of the limit | error | float32's"
    return table(f"{first_heading} | {heading}", rows)


def products(square: dict, workload: dict, long: dict, symmetric: dict, complex: dict) -> str:
    named = [(shape(pair[0]), pair) for report in (square, workload, long) for pair in pairs(report)]
    named += [(f"{shape(pair[0])}, as `a.T @ a` and `a @ a.T`", pair[::-1]) for pair in pairs(symmetric)]
    named += [(f"{shape(pair[0])}, complex64", pair) for pair in pairs(complex)]
    return product_table("M x N x K", named)


def kinds_of_data(report: dict) -> str:
    return product_table("data", ((DATA[pair[0]["name"].split()[1]], pair) for pair in pairs(report)))


def baselines(report: dict) -> str:
    pair = next(each for each in pairs(report) if shape(each[0]) == "4096x4096x4096")
    rows = (
        [each["name"], *(f"{figure(x, each['name'], 'tflops'):.0f}" for x in pair), error(each["error"])]
        for each in pair[0]["figures"]
    )
    return table("way | `a @ b` | `a @ b.T` | error", rows)


def attention(highest: dict, high: dict) -> str:
    peers = "PyTorch fused", "PyTorch unfused"
    rows = (
        [
            case["name"].replace(" ", ", "),
            f"**{min(gain(case, each) for each in peers):.2f}**",
            f"{min(gain(coarse, each) for each in peers):.2f}",
            f"{figure(case, OURS, 'microseconds'):.0f}",
            share_of_limit(case),
            error(figure(case, OURS, "error")),
            error(min(figure(case, each, "error") for each in peers)),
        ]
        for case, coarse in zip(highest["cases"], high["cases"], strict=True)
    )
    return table(
        'heads x length x size | speed-up | at `"high"` | µs | of the limit | error | PyTorch\'s', rows
    )


def convolutions(highest: dict, high: dict) -> str:
    """Tabulate a suite that lists all forward passes, then input gradients, then weight gradients."""
    plain, coarse, count = "cuDNN float32", "cuDNN TF32", len(highest["cases"]) // 3
    passes = [highest["cases"][count * i : count * (i + 1)] for i in range(3)]
    columns = [[gain(x, plain) for x in cases] for cases in passes]
    columns += [[gain(x, plain, coarse) for x in passes[0]], [gain(x, coarse) for x in high["cases"][:count]]]
    rows = [
        [case["name"].split()[0], *(f"{x:.2f}" for x in gains)]
        + [error(figure(case, each, "error")) for each in (OURS, plain)]
        for case, *gains in zip(passes[0], *columns, strict=True)
    ]
    rows.append(["geometric mean", *(f"{geometric_mean(each):.2f}" for each in columns), "", ""])
    gains = 'forward | input gradient | weight gradient | TF32\'s, forward | `"high"` over TF32, forward'
    return table(f"batch x channels x image | {gains} | error | cuDNN's", rows)


def factorisations(report: dict) -> str:
    """Tabulate the worst figure over the condition numbers, at each size."""
    peer = "PyTorch"
    calls: dict[str, dict[str, list[dict]]] = {}
    for case in report["cases"]:
        call, data = case["name"].split(", ")
        name, size = call.rsplit(" ", 1)
        name += "" if data.startswith("condition") else f", {data}"
        calls.setdefault(name, {}).setdefault(size, []).append(case)

    def residual(groups: Iterable[list[dict]]) -> float:
        return max(figure(x, OURS, "error") / figure(x, peer, "error") for cases in groups for x in cases)

    sizes = list(calls["Cholesky"])
    rows = (
        [name]
        + [f"{min(gain(x, peer) for x in found[size]):.2f}" if size in found else "" for size in sizes]
        + [f"{residual(found.values()):.2f}"]
        for name, found in calls.items()
    )
    return table(f"call | {' rows | '.join(sizes)} rows | largest residual, over PyTorch's", rows)


def decompositions(report: dict) -> str:
    """Tabulate a suite that has each shape at full rank, and then at a tenth of it."""

    def gesvda(case: dict) -> list[str]:
        if not case["name"].startswith("SVD"):
            return ["", ""]
        if not any(each["name"] == "gesvda" for each in case["figures"]):
            return ["raises", "raises"]
        return [f"{gain(case, 'PyTorch', 'gesvda'):.1f}", error(figure(case, "gesvda", "error"))]

    rows = (
        [
            full["name"].split(",")[0],
            f"**{gain(full, 'PyTorch'):.1f}**",
            f"{gain(low, 'PyTorch'):.1f}",
            *(error(figure(case, each, "error")) for case in (full, low) for each in (OURS, "PyTorch")),
            gesvda(full)[0],
            gesvda(low)[1],
        ]
        for full, low in pairs(report)
    )
    errors = "error | PyTorch's | error at low rank | PyTorch's"
    return table(
        f"call | speed-up | at low rank | {errors} | `gesvda`'s speed-up | its error at low rank", rows
    )


def programs(*reports: dict) -> str:
    rows = (
        [
            model["title"],
            f"**{figure(model, OURS, 'speedup'):.2f}**",
            f"{figure(model, TF32, 'speedup'):.2f}",
            f"{figure(model, FLOAT32, 'milliseconds'):.3g}",
            f"{(figure(model, OURS, 'peak_bytes') - figure(model, FLOAT32, 'peak_bytes')) / 2**20:+.0f}",
            *(error(figure(model, each, "output_error")) for each in (OURS, FLOAT32, TF32)),
            *(error(figure(model, each, "gradient_error")) for each in (OURS, FLOAT32)),
        ]
        for report in reports
        for model in report["models"]
    )
    errors = "error | float32's | TF32's | gradients' error | float32's"
    return table(f"program | speed-up | TF32's | float32, ms | extra peak, MiB | {errors}", rows)


TABLES: dict[str, tuple[Callable[..., str], tuple[str, ...]]] = {
    "programs": (programs, ("models",)),
    "host_programs": (programs, ("host models",)),
    "layer_programs": (programs, ("layer models",)),
    "products": (products, ("square", "workload", "long", "symmetric", "complex")),
    "baselines": (baselines, ("square",)),
    "data": (kinds_of_data, ("data",)),
    "attention": (attention, ("attention", "attention high")),
    "convolution": (convolutions, ("convolution", "convolution high")),
    "linalg": (factorisations, ("linalg",)),
    "decompositions": (decompositions, ("decompositions",)),
}
"""The function that makes each table, and the runs whose reports it takes."""


def filled(runs: dict[str, dict]) -> str:
    """Return the page's text with every table made anew."""

    def fill(found: re.Match) -> str:
        make, _ = TABLES[found[1]]
        return f"<!-- table: {found[1]} -->\n{make(*reports_of(runs, found[1]))}\n<!-- end -->"

    return re.sub(
        r"<!-- table: (\w+) -->.*?<!-- end -->", fill, PAGE.read_text(encoding="utf-8"), flags=re.DOTALL
    )


def draw_chart(reports: list[dict]) -> None:
    """Draw two bars for each program: dotwise's speed-up, and TF32 mode's."""
    from matplotlib.figure import Figure

    models = [x for report in reports for x in report["models"] if x["name"] in CHARTED]
    models.sort(key=lambda model: figure(model, OURS, "speedup"))
    chart = Figure(figsize=(7.5, 4.8), layout="constrained")
    axes = chart.subplots()
    bars = (OURS, "dotwise: float32's accuracy", "#1a66c2", 0.2), (TF32, "TF32 mode", "#c3c7cd", -0.2)
    for contender, label, colour, shift in bars:
        gains = [figure(model, contender, "speedup") for model in models]
        drawn = axes.barh([i + shift for i in range(len(models))], gains, 0.4, label=label, color=colour)
        axes.bar_label(drawn, fmt="%.2f", padding=2, fontsize=8, bbox={"color": "white", "pad": 0})
    axes.axvline(1, color="black", linewidth=0.6, zorder=0)
    axes.set_yticks(range(len(models)), [CHARTED[model["name"]] for model in models])
    axes.set_xlabel(f"speed-up over plain float32 on an {reports[0]['device'].split()[1]}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    chart.supxlabel(CHART_NOTE, fontsize=8, x=0.99, ha="right")
    chart.savefig(CHART, dpi=130)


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
    PAGE.write_text(filled(runs), encoding="utf-8")
    draw_chart(reports_of(runs, "programs") + reports_of(runs, "host_programs"))


if __name__ == "__main__":
    main()
