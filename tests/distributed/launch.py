import json
import os
import socket
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT

TIME_OUT = 200


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(scenario, *environments, before=()):
    """One process for each environment. Returns what the ranks reported, and the processes' output."""
    shared = {
        "PYTHONPATH": str(ROOT),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    command = [sys.executable, *before, "-m", "tests.distributed.scenarios", scenario]
    logs = [Path(f"output{i}.txt") for i in range(len(environments))]
    processes = []
    try:
        for environment, log in zip(environments, logs):
            with log.open("w") as file:
                processes.append(
                    subprocess.Popen(command, env={**os.environ, **shared, **environment}, stdout=file, stderr=file)
                )
        codes = [process.wait(TIME_OUT) for process in processes]
    finally:
        for process in processes:
            process.kill()
    output = "\n".join(log.read_text() for log in logs)
    assert not any(codes), output
    return [json.loads(path.read_text()) for path in sorted(Path().glob("rank*.json"))], output


def local_ranks(count):
    return [{"LOCAL_RANK": str(rank)} for rank in range(count)]
