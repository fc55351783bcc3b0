"""The `fusedvit` command."""

import sys
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from typing import Any

import click

import fusedvit
from fusedvit.corpus import atomic, claim, room
from fusedvit.corpus.cluster import Cluster
from fusedvit.corpus.job import Job, Worker
from fusedvit.corpus.progress import Progress, printable
from fusedvit.corpus.sources import Sources
from fusedvit.encoder import DEFAULT_MODEL, DTYPES
from fusedvit.errors import FusedVitError, InputError
from fusedvit.kernels.platforms import BACKENDS
from fusedvit.media import DEFAULT_DPI


class Commands(click.Group):
    """Prints the errors that we raise on purpose in one line, and exits with status 1."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FusedVitError as error:
            raise click.ClickException(printable(" ".join(map(str.strip, str(error).splitlines())))) from error


def engine_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option("--device", metavar="DEVICE", help="Such as cpu, cuda or cuda:1.  [default: the best present]"),
        click.option("--dtype", type=click.Choice(list(DTYPES)), help="[default: bfloat16 on a GPU, float32 on a CPU]"),
        click.option("--backend", type=click.Choice(BACKENDS), default="auto", show_default=True),
    ]
    for option in reversed(options):
        command = option(command)
    return command


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(fusedvit.__version__, prog_name="fusedvit")
def main() -> None:
    """The vision encoder of Qwen3-VL and Qwen3.5 on fused Triton kernels."""


@main.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("-o", "--output", metavar="DIR", required=True, help="The folder to write to.")
@click.option("--model", metavar="M", default=DEFAULT_MODEL, show_default=True, help="A checkpoint folder or hub id.")
@click.option("--revision", metavar="NAME", help="A branch, tag or commit on the hub.")
@engine_options
@click.option("--min-pixels", metavar="N", type=int, help="Scale smaller pictures, pages and frames up to this area.")
@click.option("--max-pixels", metavar="N", type=int, help="Scale larger ones down to this area.")
@click.option("--max-video-pixels", metavar="N", type=int, help="The most pixels in all frames of a video together.")
@click.option("--fps", type=float, help="Frames to take from each second of video.")
@click.option("--num-frames", metavar="N", type=int, help="Frames to take from each video, in place of --fps.")
@click.option("--dpi", type=float, default=DEFAULT_DPI, show_default=True, help="At which PDF pages are drawn.")
@click.option("--animations-as-video", is_flag=True, help="Encode an animated picture whole, not its first frame.")
@click.option("--root", metavar="DIR", help="Name outputs relative to this.  [default: the inputs' common folder]")
@click.option("--overwrite", is_flag=True, help="Also replace outputs of another model, other settings or files.")
@click.option("--verify", is_flag=True, help="Read finished outputs whole, and redo those that are damaged.")
@click.option("--ray", "address", metavar="ADDRESS", help="Run on the Ray cluster at HOST:PORT, or auto.")
def encode(inputs: tuple[str, ...], root: str | None, address: str | None, **options: Any) -> None:
    """Encode pictures, videos, PDFs, tar and Parquet shards, or folders of them.

    Writes DIR/<relative name>.safetensors for each picture or video, and a file in DIR/<relative name>.items/ for each
    page or member. Run again, it skips what is up to date. An item that fails is named, the rest go on, and the exit
    status is 1.
    """
    job, sources = Job(**options), Sources(inputs, root)
    found = sources.count()
    nothing = InputError(f"found no pictures or videos in {', '.join(inputs)}")
    if not found.files:
        raise nothing
    runner = Worker(job) if address is None else Cluster(job, address, found.files)
    atomic.sweep(job.output)
    expected = room.estimate(found.samples, runner.footprint, job.output)
    warn(room.shortage(expected.size, job.output))
    is_exact = not any(sample.sources[0].may_be_container for sample in found.samples)
    progress = Progress(found.files if is_exact else round(expected.items), is_exact)
    with closing(progress), redirect_stdout(sys.stderr):  # Ray prints its notices
        runner.run(sources, progress)
    atomic.sweep(job.output)  # after workers, or other runs, that were killed meanwhile
    warn(claim.settle(job.output))
    if progress.empty == found.files:
        raise nothing
    counted = {
        "animations read as one frame (see --animations-as-video)": progress.first_frames,
        "other files ignored": found.ignored + progress.empty,
        "hidden folders or links to a parent ignored": found.hidden,
    }
    waited = [f"waited for {progress.waits}"] if progress.encoded else []
    notes = [f"{count:,} {what}" for what, count in counted.items() if count]
    click.echo("; ".join([f"{progress} on {runner.description}", *waited, *notes]))
    sys.exit(1 if progress.failed else 0)


def warn(text: str | None) -> None:
    if text:
        click.echo(f"Warning: {printable(text)}", err=True)


@main.command()
@click.option("--model", metavar="M", help="A checkpoint folder or hub id.  [default: random weights]")
@engine_options
def check(model: str | None, device: str | None, dtype: str | None, backend: str) -> None:
    """Say which path runs here, and how far it is from fp32."""
    from fusedvit.check import check as run_check

    report = run_check(model, device=device, dtype=dtype, backend=backend)
    click.echo(str(report))
    sys.exit(0 if report.ok else 1)
