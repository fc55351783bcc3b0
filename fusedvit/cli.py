"""The `fusedvit` command."""

import sys
from collections.abc import Callable
from contextlib import closing, redirect_stdout
from typing import Any

import click

import fusedvit
from fusedvit.corpus import atomic, claim
from fusedvit.corpus.cluster import Cluster
from fusedvit.corpus.job import Job, Worker
from fusedvit.corpus.progress import Progress, printable
from fusedvit.corpus.sources import Sources
from fusedvit.encoder import DEFAULT_MODEL, DTYPES
from fusedvit.errors import FusedVitError, InputError
from fusedvit.kernels.support import BACKENDS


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
@click.option("--min-pixels", metavar="N", type=int, help="Scale smaller pictures and videos up to this area.")
@click.option("--max-pixels", metavar="N", type=int, help="Scale larger ones down. A video's frames count together.")
@click.option("--fps", type=float, help="Frames to take from each second of video.")
@click.option("--root", metavar="DIR", help="Name outputs relative to this.  [default: the inputs' common folder]")
@click.option("--overwrite", is_flag=True, help="Also replace outputs of another model, other settings or files.")
@click.option("--verify", is_flag=True, help="Read finished outputs whole, and redo those that are damaged.")
@click.option("--ray", "address", metavar="ADDRESS", help="Run on the Ray cluster at HOST:PORT, or auto.")
def encode(inputs: tuple[str, ...], root: str | None, address: str | None, **options: Any) -> None:
    """Encode pictures and videos, or folders of them.

    Writes DIR/<relative name>.safetensors for each. Run again, it skips what is up to date. A file that fails is named,
    the rest go on, and the exit status is 1.
    """
    job, sources = Job(**options), Sources(inputs, root)
    found = sources.count()
    if not found.files:
        raise InputError(f"found no pictures or videos in {', '.join(inputs)}")
    runner = Worker(job) if address is None else Cluster(job, address, found.files)
    atomic.sweep(job.output)
    with closing(Progress(found.files)) as progress, redirect_stdout(sys.stderr):  # Ray prints its notices
        runner.run(sources, progress)
    atomic.sweep(job.output)  # after workers, or other runs, that were killed meanwhile
    if warning := claim.settle(job.output):
        click.echo(f"Warning: {printable(warning)}", err=True)
    notes = [
        f"waited for {progress.waits}" if progress.encoded else "",
        f"{found.ignored:,} other files ignored" if found.ignored else "",
        f"{found.hidden:,} hidden folders or links to a parent ignored" if found.hidden else "",
    ]
    click.echo("; ".join(filter(None, [f"{progress} on {runner.description}", *notes])))
    sys.exit(1 if progress.failed else 0)


@main.command()
@click.option("--model", metavar="M", help="A checkpoint folder or hub id.  [default: random weights]")
@engine_options
def check(model: str | None, device: str | None, dtype: str | None, backend: str) -> None:
    """Say which path runs here, and how far it is from fp32."""
    from fusedvit.check import check as run_check

    report = run_check(model, device=device, dtype=dtype, backend=backend)
    click.echo(str(report))
    sys.exit(0 if report.ok else 1)
