"""`python -m tests.corpus.kill_loop OUT ARGUMENT...`: start the command, kill it at a random moment, and so on.

Each run is a fork, which saves importing torch. Prints the number of kills once a run has come to its end.
"""

import itertools
import multiprocessing
import random
import sys
import time
from pathlib import Path

from fusedvit.cli import main
from fusedvit.corpus.format import read_header


def kill_until_done(out, arguments):
    chance = random.Random(0)
    for kills in itertools.count():
        goal = len(list(out.rglob("*.safetensors"))) + chance.randrange(8)
        run = multiprocessing.get_context("fork").Process(target=main, args=([*arguments, "-o", str(out)],))
        run.start()
        # Every other kill aims at a write in progress.
        while run.is_alive() and len(list(out.rglob("*.safetensors"))) < goal:
            time.sleep(0.001)
        while kills % 2 and run.is_alive() and not any(out.glob(".*.partial")):
            pass
        time.sleep(0 if kills % 2 else chance.random() * 0.01)
        run.kill()
        run.join()
        for path in out.rglob("*.safetensors"):
            with open(path, "rb") as file:
                assert read_header(file), f"{path} is partial"
        if run.exitcode >= 0:
            return kills


if __name__ == "__main__":
    print(kill_until_done(Path(sys.argv[1]), sys.argv[2:]))
