"""The command, with Ray workers that compute on the CPU in place of their GPU, and that die on `crash` in a name."""

import dataclasses
import os

from fusedvit import cli, media
from fusedvit.corpus import cluster


def crashing(function):
    def call(path, *arguments, **options):
        if "crash" in os.path.basename(getattr(path, "model", path)):
            os._exit(139)
        return function(path, *arguments, **options)

    return call


class EncodeFiles(cluster.EncodeFiles):
    def __init__(self, job, *arguments):
        assert (job.device, os.environ["CUDA_VISIBLE_DEVICES"]) == ("cuda", "0")
        media.prepare_image, cluster.Worker = crashing(media.prepare_image), crashing(cluster.Worker)
        super().__init__(dataclasses.replace(job, device="cpu"), *arguments)


if __name__ == "__main__":
    from tests.corpus import ray_stand_in  # under a name that the workers can import

    cluster.EncodeFiles = ray_stand_in.EncodeFiles
    cli.main()
