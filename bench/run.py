"""Check fusedvit against transformers on a real-size tower with random weights, and time it beside its peers.

With a GPU: both towers, every workload, peer and section. Without one: the 8B tower on a thumbnail, in two minutes.
Rows are saved as they come, and replace their like in the result file.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT))

import torch  # noqa: E402

from bench import corpus, host_time, peers, preprocess, report, sections, timing  # noqa: E402
from fusedvit.vit.synthetic import TOWERS  # noqa: E402

PACKAGES = ("torch", "triton", "transformers", "flash-attn", "fa3-fwd", "flash-attn-4", "vllm")
BY_TOWER = sections.SECTIONS | host_time.SECTIONS
SECTIONS = [*BY_TOWER, "corpus", "preprocess"]
OF_THE_HOST = ["files", *host_time.SECTIONS, "corpus"]


def arguments(gpu: bool) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--stand-in", type=float, nargs="?", const=1, default=0, metavar="SLOWDOWN", help="time the host without a GPU"
    )
    names, engines = list(sections.workloads(0)), list(peers.ENGINES)
    parser.add_argument("--towers", "--tower", nargs="+", choices=TOWERS, default=["8b", "2b"] if gpu else ["8b"])
    parser.add_argument("--workloads", nargs="+", choices=names, default=names[:-1] if gpu else ["thumbnail"])
    parser.add_argument("--engines", nargs="+", choices=engines, default=[e for e in engines if gpu or e != "tuned"])
    parser.add_argument(
        "--sections", nargs="+", choices=SECTIONS, default=SECTIONS if gpu else ["encoder", "preprocess"]
    )
    parser.add_argument("--backend", choices=["auto", "triton", "torch"], default="triton" if gpu else "auto")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16" if gpu else "float32")
    parser.add_argument("--rounds", type=int, default=3, help="the least number of timed rounds")
    parser.add_argument("--seconds", type=float, default=1.0, help="more rounds while a workload has this time left")
    parser.add_argument("--seed", type=int, default=0, help="draws the pixels, and the mixed workload's sizes")
    parser.add_argument("--files", type=int, default=2500, help="pictures in the corpus section")
    parser.add_argument("--scratch", type=Path, help="where the corpus section writes: 10 MB a file for the 8B tower")
    parser.add_argument("--output", type=Path, help="default: out/<gpu>.json, and its chart beside it")
    if not (options := parser.parse_args()).stand_in:
        return options
    parser.set_defaults(sections=OF_THE_HOST, workloads=["photo", "1080p"], backend="triton", dtype="bfloat16")
    options = parser.parse_args()
    if gpu or os.environ.get("TRITON_INTERPRET") == "1" or not set(options.sections) <= set(OF_THE_HOST):
        parser.error(f"--stand-in serves {', '.join(OF_THE_HOST)}, with no GPU in sight and the interpreter off")
    return options


def describe(device: torch.device, options: argparse.Namespace) -> dict[str, Any]:
    git = subprocess.run("git describe --always --dirty", shell=True, cwd=CHECKOUT, capture_output=True, text=True)
    installed = {re.sub("[_.]", "-", (d.metadata["Name"] or "").lower()): d.version for d in metadata.distributions()}
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    return {
        "gpu": gpu,
        "device": gpu or f"{platform.machine()} CPU, {torch.get_num_threads()} threads",
        "commit": os.environ.get("FUSEDVIT_COMMIT") or git.stdout.strip() or "unknown",
        "versions": {name: installed[name] for name in PACKAGES if name in installed},
        "dtype": options.dtype,
        "interpreted": os.environ.get("TRITON_INTERPRET") == "1",
        "stand_in": options.stand_in,
        "seed": options.seed,
    }


class Results:
    """The result file. Runs on the same device, commit and settings add to it; any other starts it anew."""

    def __init__(self, path: Path, header: dict[str, Any]) -> None:
        earlier = json.loads(path.read_bytes()) if path.exists() else {}
        self.path, self.data = path, earlier if earlier.items() >= header.items() else header

    def add(self, section: str, rows: list[dict[str, Any]]) -> None:
        def key(row: dict[str, Any]) -> tuple:
            return row.get("tower"), row.get("workload"), row.get("engine")

        name = report.key_of(section)
        self.data[name] = list({key(row): row for row in [*self.data.get(name, []), *rows]}.values())
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.with_suffix(".partial").write_text(json.dumps(self.data, indent=1) + "\n")
        self.path.with_suffix(".partial").replace(self.path)


def main() -> None:
    device = timing.default_device()
    options = arguments(device.type == "cuda")
    header, dtype = describe(device, options), getattr(torch, options.dtype)
    slug = re.sub(r"\W+", "-", (header["gpu"] or ("stand-in" if options.stand_in else "cpu")).lower())
    results = Results(options.output or CHECKOUT / "out" / f"{slug}.json", header)
    torch.manual_seed(options.seed)
    torch.backends.cudnn.allow_tf32 = False  # the fp32 reference must be true fp32
    results.data["ceiling_tflops"] = timing.matrix_ceiling(device, dtype)
    grids = {name: sections.workloads(options.seed)[name] for name in options.workloads}

    for tower in options.towers:
        run = options.rounds, options.seconds, options.stand_in
        setup = sections.Setup(tower, grids, options.engines, options.backend, device, dtype, *run)
        with host_time.device_for(tower, options.stand_in):
            for section in filter(BY_TOWER.__contains__, options.sections):
                for rows in BY_TOWER[section](setup):
                    results.add(section, [{"tower": tower, **row} for row in rows])
                    print(f"{section}: {tower} {rows[0]['workload']}", file=sys.stderr, flush=True)
            if "corpus" in options.sections:
                engine = {"backend": options.backend, "dtype": options.dtype} if setup.has_device else {}
                results.add("corpus", corpus.against_bare_encoder(tower, options.files, options.scratch, **engine))
    if "preprocess" in options.sections:
        results.add("preprocess", preprocess.measure(3 * options.rounds))

    print(report.text(results.data))
    print(f"\nSaved {results.path}; {report.chart(results.data, results.path.with_suffix('.png'))}")
    if faults := report.faults(results.data):
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    with torch.no_grad():
        main()
