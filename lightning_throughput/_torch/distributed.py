"""What we need to know of `torch.distributed`."""

from contextlib import suppress
from typing import Any

import torch

from lightning_throughput._torch import modules


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def tensor_parallel_size() -> int:
    """Of the newest mesh that ModelParallelStrategy built. A dimension that spans the job has no group of its own."""
    with suppress(AttributeError):
        for group in reversed(torch.distributed.distributed_c10d._world.pg_map):
            if group.group_desc == "mesh_tensor_parallel":
                return group.size()
            if group.group_desc == "mesh_data_parallel":
                return torch.distributed.get_world_size() // group.size()
    return 1


def allows_uneven_inputs(model: torch.nn.Module) -> bool:
    """Whether this is a DDP module that has been put under `Join`, perhaps inside a wrapper."""
    if config := vars(model).get("_join_config"):
        return config.enable
    children = modules.children(model)
    inner = children.get("_forward_module", children.get("_orig_mod"))
    return inner is not None and allows_uneven_inputs(inner)
