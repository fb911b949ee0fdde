"""Runs a module as `python -m` would, in a fork of a process that has imported torch, which takes ten seconds."""

import multiprocessing
import os
import runpy
import sys
from pathlib import Path

TIME_OUT = 200

_context = multiprocessing.get_context("forkserver")
# Not Lightning, which reads the rank from the environment as it is imported.
_context.set_forkserver_preload(["torch._dynamo", "torchmetrics", "transformers.models.llama.modeling_llama"])


def run_code(code, exit_code=0):
    Path("script.py").write_text(code)
    return run_module("script", [], [{}], exit_code)


def run_module(module, arguments, environments, exit_code=0):
    """One process for each environment, all at once and in the working directory. Returns their output."""
    logs = [Path(f"output{number}.txt").absolute() for number in range(len(environments))]
    processes = [
        _context.Process(target=_main, args=(module, arguments, {**os.environ, **environment}, log))
        for environment, log in zip(environments, logs)
    ]
    for process in processes:
        process.start()
    try:
        for process in processes:
            process.join(TIME_OUT)
        codes = [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
    output = "\n".join(log.read_text() for log in logs)
    assert codes == [exit_code] * len(processes), output
    return output


def _main(module, arguments, environment, log):
    import torch

    torch.set_num_threads(1)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    sys.argv[1:] = arguments
    sys.path.insert(0, os.getcwd())
    runpy.run_module(module, run_name="__main__", alter_sys=True)
