"""The same job on Ray Data, on a cluster that the user started. Ray does the scheduling and the retries."""

import dataclasses
import logging
import os
import pickle
import re
import socket
from collections import Counter
from collections.abc import Hashable, Iterable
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
MAX_DEATHS = 2  # of a worker, over one file alone or over loading the model. One may be a node that was taken away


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
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        ray, recipes = self._ray, set()
        try:
            here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
            attempts = ray.remote(num_cpus=0, scheduling_strategy=here)(Attempts).remote()
            # One block is one task. The names wait in the object store, which spills to disk, and not in this process.
            tasks = batches(sources, self._task_files, lambda source: self._task_files if _is_shard(source) else 1)
            blocks = [ray.put(pyarrow.table({"sources": [pickle.dumps(task)]})) for task in enumerate(tasks)]
            replies = ray.data.from_arrow_refs(blocks).map_batches(
                EncodeFiles,
                fn_constructor_args=(*self._arguments, attempts),
                batch_size=1,  # a row is a task. With GPUs, Ray insists on a number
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


class Attempts:
    """An actor that outlives the workers. Ray retries a task without limit, and does not say which try this is."""

    def __init__(self) -> None:
        self._begun: Counter[Hashable] = Counter()

    def begin(self, step: Hashable) -> int:
        """How often the step was begun before and did not end."""
        self._begun[step] += 1
        return self._begun[step] - 1

    def end(self, step: Hashable) -> None:
        del self._begun[step]


class EncodeFiles:
    """The actor. Our own errors travel as replies, because Ray would bury them in tracebacks."""

    def __init__(self, job: Job, model_name: str, threads: int, attempts: Any) -> None:
        torch.set_num_threads(threads)
        self._job, self._model_name, self._attempts = job, model_name, attempts
        self._worker: Worker | None = None

    def __call__(self, block: Any) -> Any:
        import pyarrow

        replies = [self._run(*pickle.loads(task)) for task in block["sources"].to_pylist()]
        return pyarrow.table({"reply": list(map(pickle.dumps, replies))})

    def _run(self, task: int, sources: list[Source | Failed]) -> Reply | FusedVitError:
        """After a worker has died in this task, its files go one by one, so that a further death has a name."""
        try:
            self._worker = worker = self._worker or self._load(task)
            reply = Reply(worker.recipe, [])
            if not self._begin(task):
                worker.run(sources, reply.outcomes.append)
            else:
                for number, source in enumerate(sources):
                    if self._begin((task, number)) >= MAX_DEATHS:
                        cause = "the worker's process died each time: a decoder crashed on it, or memory ran out"
                        reply.outcomes.append(Failed(source.path, cause))
                        continue
                    worker.run([source], reply.outcomes.append)
                    self._end((task, number))
            self._end(task)
        except FusedVitError as error:
            return error
        return reply

    def _load(self, task: int) -> Worker:
        if self._begin((task, "load")) >= MAX_DEATHS:
            raise ClusterError(f"workers keep dying as they load {self._model_name}: see Ray's logs")
        worker = Worker(self._job, self._model_name)
        self._end((task, "load"))
        return worker

    def _begin(self, step: Hashable) -> int:
        import ray

        return ray.get(self._attempts.begin.remote(step))

    def _end(self, step: Hashable) -> None:
        self._attempts.end.remote(step)  # in order with this process's next `begin`, which is awaited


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
