"""The same job on Ray Data, on a cluster that the user started. Ray does the scheduling and the retries."""

import dataclasses
import logging
import os
import pickle
import re
import socket
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from fusedvit import loader
from fusedvit.corpus.job import Job, Worker
from fusedvit.corpus.outcome import Failed, Outcome, Report
from fusedvit.corpus.recipe import Recipe
from fusedvit.corpus.room import Footprint
from fusedvit.corpus.sources import Source
from fusedvit.encoder import DTYPES
from fusedvit.errors import FusedVitError, InputError
from fusedvit.media import SETTINGS_FILES, Preprocessing, batches

MAX_TASK_FILES = 512
TASKS_PER_WORKER = 8  # at least, so that workers finish together
CONNECT_SECONDS = 5


class ClusterError(FusedVitError):
    """The cluster cannot be reached or cannot run the job."""


class Reply(NamedTuple):
    recipe: Recipe
    outcomes: list[Outcome]


class Cluster:
    """Has a `Worker`'s interface. Every node must see the inputs, the output folder and a local model at one path."""

    def __init__(self, job: Job, address: str, files: int) -> None:
        if job.device not in (None, "cpu", "cuda"):
            raise InputError(f"with --ray, --device must be cpu or cuda, not {job.device}: Ray assigns the GPUs")
        ray = self._ray = _connect(address)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        gpus = sum(int(node.get("GPU", 0)) for node in nodes)
        if job.device == "cuda" or (gpus and job.device is None):
            device, self._workers, self._resources = "cuda", gpus, {"num_gpus": 1, "num_cpus": 0}
        else:
            # As many threads as this process would use: the last bits of PyTorch's CPU results depend on their number.
            cpus = [int(node.get("CPU", 0)) for node in nodes]
            threads = max(1, min(torch.get_num_threads(), max(cpus)))
            device, self._workers, self._resources = "cpu", sum(n // threads for n in cpus), {"num_cpus": threads}
        if not self._workers:
            raise ClusterError(f"the Ray cluster at {address} has no {'GPU' if device == 'cuda' else 'CPU'}s")
        self._workers = min(self._workers, files)
        self._task_files = max(1, min(MAX_TASK_FILES, files // (TASKS_PER_WORKER * self._workers)))
        model = os.path.abspath(job.model) if os.path.exists(job.model) else job.model
        remote = dataclasses.replace(job, model=model, output=os.path.abspath(job.output), device=device)
        self._arguments = (remote, job.model, self._resources["num_cpus"] or 1)
        self.footprint = _footprint(job, device)
        self.description = f"Ray, {self._workers} x {device}"

    def run(self, sources: Iterable[Source | Failed], report: Report) -> None:
        import pyarrow

        ray, recipes = self._ray, set()
        try:
            # One block is one task. The names wait in the object store, which spills to disk, and not in this process.
            tasks = batches(sources, self._task_files, lambda source: self._task_files if _is_shard(source) else 1)
            blocks = [ray.put(pyarrow.table({"sources": [pickle.dumps(task)]})) for task in tasks]
            replies = ray.data.from_arrow_refs(blocks).map_batches(
                EncodeFiles,
                fn_constructor_args=self._arguments,
                batch_size=None,
                batch_format="pyarrow",
                compute=ray.data.ActorPoolStrategy(size=self._workers),
                **self._resources,
            )
            for block in replies.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                for reply in map(pickle.loads, block["reply"].to_pylist()):
                    if isinstance(reply, FusedVitError):
                        raise reply
                    recipes.add(reply.recipe)
                    if len(recipes) > 1:
                        raise ClusterError("the workers loaded different weights or settings for the same --model")
                    for outcome in reply.outcomes:
                        report(outcome)
        except ray.exceptions.RayError as error:
            raise ClusterError(f"Ray gave up on the job: {getattr(error, 'cause', None) or error}") from error
        finally:
            ray.shutdown()


class EncodeFiles:
    """The actor. Our own errors travel as replies, because Ray would bury them in tracebacks."""

    def __init__(self, job: Job, model_name: str, threads: int) -> None:
        torch.set_num_threads(threads)
        self._job, self._model_name = job, model_name
        self._worker: Worker | None = None

    def __call__(self, block: Any) -> Any:
        import pyarrow

        sources = [source for task in block["sources"].to_pylist() for source in pickle.loads(task)]
        return pyarrow.table({"reply": [pickle.dumps(self._run(sources))]})

    def _run(self, sources: list[Source | Failed]) -> Reply | FusedVitError:
        try:
            self._worker = self._worker or Worker(self._job, self._model_name)
            reply = Reply(self._worker.recipe, [])
            self._worker.run(sources, reply.outcomes.append)
        except FusedVitError as error:
            return error
        return reply


def _is_shard(source: Source | Failed) -> bool:
    """One holds thousands of items, so it is a task by itself."""
    return isinstance(source, Source) and source.kind in ("tar", "parquet")


def _footprint(job: Job, device: str) -> Footprint | None:
    """From the config alone. None if this process cannot read it: the workers may, and else they say why."""
    try:
        checkpoint = loader.Checkpoint(job.model, job.revision)
        settings = Preprocessing.from_files(checkpoint.settings(SETTINGS_FILES), checkpoint.vision_config)
    except FusedVitError:
        return None
    dtype = job.dtype or checkpoint.saved_dtype(torch.device(device)) or ("float32" if device == "cpu" else "bfloat16")
    return Footprint(checkpoint.vision_config, DTYPES.get(str(dtype), torch.float32).itemsize, job.override(settings))


def _connect(address: str) -> Any:
    """The `ray` module, connected. Given "local" or nothing, even through RAY_ADDRESS, Ray would start a cluster."""
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    endpoint = re.fullmatch(r"([^/\s]+):(\d{1,5})", address)
    if not endpoint and address != "auto":
        raise InputError(
            f"--ray takes HOST:PORT or auto, not {address!r}. It joins a cluster that `ray start --head` has started"
        )
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "1")  # Ray's default is 20 tries of 40 seconds each
    try:
        import ray
        import ray.data
    except ImportError as error:
        raise ClusterError(f"--ray needs Ray Data: pip install 'ray[data]' ({error})") from error
    try:
        if endpoint:  # a refusal is known at once, but Ray would wait it out
            socket.create_connection((endpoint[1].strip("[]"), int(endpoint[2])), CONNECT_SECONDS).close()
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise ClusterError(f"cannot join a Ray cluster at {address}: {error}") from error
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    return ray
