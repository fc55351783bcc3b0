"""Tables and charts of a result file.

python -m bench.report bench/results/NAME.json
"""

import json
import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]
OURS = "fusedvit"
TITLES = {
    "encoder": "The whole encoder",
    "attention": "Attention alone",
    "gemms": "Each GEMM with what is fused into it",
    "files": "From a JPEG file to embeddings",
    "python": "Python time of one pass, without its launches",
}
FORMATS = {
    "median_ms": ("Median ms", "{:.4g}"),
    "spread": ("Spread", "{:.1%}"),
    "ratio": ("Time / ours", "{:.2f}x"),
    "tflops": ("TFLOP/s", "{:.3g}"),
    "share": ("Of ceiling", "{:.0%}"),
    "peak_mb": ("Peak MB", "{:.0f}"),
    "cold_ms": ("First call ms", "{:.0f}"),
    "error": ("Error", "{:.1e}"),
}


def key_of(section: str) -> str:
    """Where a section's rows are in the file."""
    return "rows" if section == "encoder" else section


def markdown(rows: Sequence[Mapping[str, object]]) -> str:
    """A table whose columns line up in a terminal too. Columns that are empty throughout are left out."""
    columns = [
        name
        for name in dict.fromkeys(name for row in rows for name in row)
        if any(row.get(name, "") != "" for row in rows)
    ]
    cells = [columns, *([str(row.get(column, "")) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in cells)


def cases(rows: Iterable[Row]) -> dict[tuple[str, str], dict[str, Row]]:
    """The rows that were timed, by (tower, workload) and then by engine."""
    grouped: dict[tuple[str, str], dict[str, Row]] = {}
    for row in rows:
        if "median_ms" in row:
            grouped.setdefault((row["tower"], row["workload"]), {})[row["engine"]] = row
    return grouped


def table(rows: list[Row], ceiling: float) -> str:
    lines = []
    for (tower, workload), engines in cases(rows).items():
        for engine, row in engines.items():
            values = dict(row)
            if OURS in engines and len(engines) > 1:
                values["ratio"] = row["median_ms"] / engines[OURS]["median_ms"]
            if "flops" in row:
                values["tflops"] = row["flops"] / row["median_ms"] / 1e9
                values["share"] = values["tflops"] / ceiling
            cells = {title: form.format(values[key]) if key in values else "" for key, (title, form) in FORMATS.items()}
            lines.append({"Tower": tower, "Workload": workload, "Engine": engine, **cells, "Note": row.get("note", "")})
    absent = dict.fromkeys(f"- {row['engine']}: {' '.join(row['status'].split())}" for row in rows if "status" in row)
    return "\n\n".join(filter(None, [markdown(lines) if lines else "", "\n".join(absent)]))


def ratios(rows: Iterable[Row], peers: Sequence[str], field: str = "median_ms", ours: str = OURS) -> dict[str, float]:
    """The best of these peers over ours, wherever both were measured."""
    found = {}
    for case, engines in cases(rows).items():
        values = [engines[peer][field] for peer in peers if engines.get(peer, {}).get(field)]
        if values and engines.get(ours, {}).get(field):
            found[" ".join(case)] = min(values) / engines[ours][field]
    return found


def targets(result: Row) -> str:
    """The project's targets for an H100, met or not."""
    encoder = result.get("rows", [])
    long = [
        r
        for r in result.get("attention", [])
        if r["tower"] == "8b" and r["workload"] in ("photo", "1080p", "page", "12mp")
    ]
    worst, mean = min, statistics.geometric_mean
    goals: list[tuple[str, float, Any, dict[str, float]]] = [
        ("Speed against transformers-flash, worst workload", 2.0, worst, ratios(encoder, ["transformers-flash"])),
        ("Speed against tuned, geometric mean", 1.3, mean, ratios(encoder, ["tuned"])),
        ("Speed against tuned, worst workload", 1.0, worst, ratios(encoder, ["tuned"])),
        ("Attention against FlashAttention 2, worst", 2.0, worst, ratios(long, ["flash2"])),
        ("Attention against FlashAttention 3 and cuDNN, worst", 1.2, worst, ratios(long, ["flash3", "cudnn"])),
        ("JPEG to embeddings against stock, worst", 3.0, worst, ratios(result.get("files", []), ["transformers"])),
        (
            "transformers-flash's memory over ours, worst",
            2.0,
            worst,
            ratios(encoder, ["transformers-flash"], "peak_mb"),
        ),
        ("Stock's error over ours, worst", 1.0, worst, ratios(encoder, ["transformers-sdpa"], "error")),
    ]
    rows = []
    for name, goal, reduce, found in goals:
        value = reduce(found.values()) if found else None
        outcome = "not measured" if value is None else f"{value:.2f}x, {'met' if value >= goal else 'missed'}"
        rows.append({"Target": name, "Goal": f"{goal:.1f}x", "Result": outcome})
    return markdown(rows)


def faults(result: Row) -> list[str]:
    """Where fusedvit failed, or is further from fp32 than 1.5 times stock's own error."""
    rows = [row for section in TITLES for row in result.get(key_of(section), [])]
    found = [f"{row['engine']} {row['status']}" for row in rows if row["engine"].startswith(OURS) and "status" in row]
    for case, engines in cases(result.get("rows", [])).items():
        if OURS in engines and "transformers-sdpa" in engines:
            error, limit = engines[OURS]["error"], max(5e-5, 1.5 * engines["transformers-sdpa"]["error"])
            if not error <= limit:
                found.append(f"fusedvit is WRONG on {' '.join(case)}: error {error:.1e}, limit {limit:.1e}")
    return found


def text(result: Row) -> str:
    from bench import hosts, preprocess

    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    parts = [
        f"{result['device']}, {result['dtype']}; {versions}; commit {result['commit']}.\n"
        f"Matrix ceiling: {result['ceiling_tflops']:.3g} TFLOP/s. Error is relative to transformers in fp32."
    ]
    if not result["gpu"]:
        parts.append("No GPU was present. These are CPU times, and say nothing of the kernels' speed.")
    if result.get("interpreted"):
        parts.append("Triton's interpreter was on: every time of a kernel below is the interpreter's.")
    for section, title in TITLES.items():
        if rows := result.get(key_of(section)):
            parts += [f"## {title}", table(rows, result["ceiling_tflops"])]
    if "preprocess" in result:
        parts += ["## From a JPEG file to the tensor that is uploaded", preprocess.table(result["preprocess"])]
    if "hosts" in result:
        parts += ["## Inside transformers", hosts.table(result["hosts"])]
    if result["gpu"]:
        parts += ["## Targets", targets(result)]
    return "\n\n".join(parts)


def chart(result: Row, path: Path) -> str:
    """Draw each peer's time over ours, and say what was done."""
    rows = result.get("rows", [])
    series = {row["engine"]: ratios(rows, [row["engine"]]) for row in rows if row["engine"] != OURS}
    series = {peer: values for peer, values in series.items() if values}
    if not series:
        return "nothing to chart"
    try:
        from matplotlib.figure import Figure
    except ImportError:
        return "no chart, for want of matplotlib"
    names = list(dict.fromkeys(name for values in series.values() for name in values))
    axes = Figure(figsize=(8, 1.8 + 0.2 * len(names) * len(series)), layout="constrained").subplots()
    for number, (peer, values) in enumerate(series.items()):
        places = [names.index(name) + 0.8 * (number + 0.5) / len(series) - 0.4 for name in values]
        axes.bar_label(axes.barh(places, list(values.values()), 0.8 / len(series), label=peer), fmt="%.2fx", padding=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set(
        xlabel="peer's time / fusedvit's time (over 1: fusedvit is faster)",
        title=f"{result['device']}, {result['dtype']}",
    )
    figure: Any = axes.figure
    figure.legend(loc="outside lower center", ncols=len(series))
    figure.savefig(path, dpi=120)
    return f"chart in {path}"


if __name__ == "__main__":
    source = Path(sys.argv[1])
    loaded = json.loads(source.read_bytes())
    print(text(loaded), chart(loaded, source.with_suffix(".png")), sep="\n\n")
