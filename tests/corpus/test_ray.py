import importlib.util
import os
import sys

import pytest

from tests.corpus.tools import in_namespaces


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
def test_the_ray_cases_pass_in_a_network_of_their_own(tmp_path):
    """A starting Ray probes cloud metadata addresses, so it gets loopback alone. Its processes end with the test."""
    flags = ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [sys.executable, "-m", "pytest", "tests/corpus/ray_cases.py", f"--basetemp={tmp_path}", "--durations=5"]
    environment = os.environ | {"PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin"}
    run = in_namespaces(flags, "ip link set lo up", command, env=environment, timeout=900)
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    assert "skipped" not in run.stdout
