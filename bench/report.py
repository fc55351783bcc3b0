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
    "latency": "A small call, beside the device's own time for it",
    "launching": "The host's time to launch a pass without a graph, beside the device's",
    "cold": "From an empty Triton cache",
}
FORMATS = {
    "median_ms": ("Median ms", "{:.4g}"),
    "spread": ("Spread", "{:.1%}"),
    "ratio": ("Time / ours", "{:.2f}x"),
    "sustained_ms": ("Sustained ms", "{:.4g}"),
    "sustained_ratio": ("Sustained / ours", "{:.2f}x"),
    "host_ms": ("Host ms", "{:.3f}"),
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
                if "sustained_ms" in row:
                    values["sustained_ratio"] = row["sustained_ms"] / engines[OURS]["sustained_ms"]
            if "flops" in row:
                values["tflops"] = row["flops"] / row.get("sustained_ms", row["median_ms"]) / 1e9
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
    """The project's targets for an H100, met or not. A speed must meet its goal in single calls and sustained."""

    def rows_of(section: str, tower: str | None = None, workload: str | None = None) -> list[Row]:
        rows = result.get(key_of(section), [])
        return [row for row in rows if tower in (None, row["tower"]) and workload in (None, row.get("workload"))]

    worst, mean, packed = min, statistics.geometric_mean, f"{OURS}-packed"
    times, everything = ("median_ms", "sustained_ms"), rows_of("encoder")
    goals: list[tuple[str, float, Any, list[Row], str, tuple[str, ...], str]] = [
        ("Against transformers-flash, worst workload", 2.2, worst, everything, "transformers-flash", times, OURS),
        ("Against tuned, geometric mean, 8B", 1.35, mean, rows_of("encoder", "8b"), "tuned", times, OURS),
        ("Against tuned, geometric mean, 2B", 1.2, mean, rows_of("encoder", "2b"), "tuned", times, OURS),
        ("Against tuned, worst workload", 1.0, worst, everything, "tuned", times, OURS),
        ("Long attention against flash3, 72", 1.6, worst, rows_of("attention", "8b", "page"), "flash3", times, packed),
        ("Long attention against flash3, 64", 1.3, worst, rows_of("attention", "2b", "page"), "flash3", times, packed),
        ("JPEG to embeddings against stock, worst", 3.0, worst, rows_of("files"), "transformers", times, OURS),
        ("Stock's memory over ours, worst", 2.0, worst, everything, "transformers-flash", ("peak_mb",), OURS),
        ("Stock's error over ours, worst", 1 / 0.6, worst, everything, "transformers-sdpa", ("error",), OURS),
    ]  # fmt: skip
    lines = []
    for name, goal, reduce, rows, peer, fields, ours in goals:
        values = [reduce(found.values()) for field in fields if (found := ratios(rows, [peer], field, ours))]
        shown = " / ".join(f"{value:.2f}x" for value in values)
        outcome = f"{shown}, {'met' if min(values) >= goal else 'missed'}" if values else "not measured"
        lines.append({"Target": name, "Goal": f"{goal:.2f}x", "Result (single / sustained)": outcome})
    return markdown(lines)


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
    from bench import preprocess

    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    parts = [
        f"{result['device']}, {result['dtype']}; {versions}; commit {result['commit']}.\n"
        f"Matrix ceiling: {result['ceiling_tflops']:.3g} TFLOP/s. Error is relative to transformers in fp32."
    ]
    if result.get("stand_in"):
        played = f"the device's are played back, times {result['stand_in']:g}"
        parts.append(f"STAND-IN: no GPU was present. The host's times are measured, and {played}.")
    elif not result["gpu"]:
        parts.append("No GPU was present. These are CPU times, and say nothing of the kernels' speed.")
    if result.get("interpreted"):
        parts.append("Triton's interpreter was on: every time of a kernel below is the interpreter's.")
    for section, title in TITLES.items():
        if rows := result.get(key_of(section)):
            parts += [f"## {title}", table(rows, result["ceiling_tflops"])]
    if "preprocess" in result:
        parts += ["## From a JPEG file to the tensor that is uploaded", preprocess.table(result["preprocess"])]
    if "corpus" in result:
        rounded = [{k: round(v, 2) if isinstance(v, float) else v for k, v in row.items()} for row in result["corpus"]]
        parts += ["## `fusedvit encode` beside the bare encoder", markdown(rounded)]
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
