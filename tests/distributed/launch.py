import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT
from tests.processes import TIME_OUT, run_module

SCENARIOS = "tests.distributed.scenarios"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(scenario, *environments, module=SCENARIOS):
    """One process for each environment. Returns what the ranks reported."""
    shared = _meeting_place()
    run_module(module, [scenario], [shared | environment for environment in environments])
    return _reports()


def launch_as_a_script(scenario, **environment):
    """In a new interpreter, which starts its ranks itself."""
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **_meeting_place(), **environment}
    subprocess.run([sys.executable, "-m", SCENARIOS, scenario], env=environment, timeout=TIME_OUT, check=True)
    return _reports()


def local_ranks(count):
    return [{"LOCAL_RANK": str(rank)} for rank in range(count)]


def _meeting_place():
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"}


def _reports():
    return [json.loads(path.read_text()) for path in sorted(Path().glob("rank*.json"))]
