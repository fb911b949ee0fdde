"""Questions about a model that a loop hands us: what wraps it, where it runs, and which ranks share its batches."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# Context parallelism is not among them: the engine tells it from the batches, and counts each rank's part.
_TENSOR_PARALLEL_NAMES = {"tp", "tensor", "tensor_parallel", "model", "model_parallel", "mp"}


def hold(models: Mapping[str, nn.Module]) -> nn.Module:
    """The engine probes the children of the module that it is given, and never that module itself."""
    holder = nn.Module()
    for name, model in models.items():
        holder.add_module(name, unwrapped(model))
    return holder


def unwrapped(model: nn.Module) -> nn.Module:
    """Without the wrappers of Fabric and DDP, which hide the names of its arguments. That of `torch.compile` stays."""
    if fabric_strategy(model):
        model = model.get_submodule("_forward_module")
    return model.module if isinstance(model, DistributedDataParallel) else model


def fabric_strategy(model: nn.Module) -> Any:
    """None unless Fabric has set the model up. We go by name, so as not to import Lightning."""
    return vars(model).get("_strategy") if type(model).__name__ == "_FabricModule" else None


def rank_and_world_size() -> tuple[int, int]:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def device_of(model: nn.Module) -> torch.device:
    for parameter in model.parameters():
        if parameter.device.type not in ("cpu", "meta"):
            return parameter.device
    if rank_and_world_size()[1] > 1 and dist.get_backend() == "nccl":  # the weights are offloaded
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def has_bf16_weights(model: nn.Module) -> bool:
    return any(parameter.dtype is torch.bfloat16 for parameter in model.parameters())


def ranks_per_batch(model: nn.Module, mesh: Any = None) -> int:
    """The size of tensor parallelism, by the given device mesh or else by those of the model's weights."""
    if mesh is not None:
        return _tensor_parallel_size(mesh)
    meshes = {parameter.device_mesh for parameter in model.parameters() if hasattr(parameter, "device_mesh")}
    if not meshes:
        return 1
    from torch.distributed.fsdp import FSDPModule

    has_fsdp = any(isinstance(module, FSDPModule) for module in model.modules())
    sizes = [_tensor_parallel_size(mesh) for mesh in meshes]
    if not has_fsdp:  # then nothing else would have spread the weights over a mesh without names
        sizes += [mesh.size() for mesh in meshes if mesh.ndim == 1 and not mesh.mesh_dim_names]
    return max(sizes)


def _tensor_parallel_size(mesh: Any) -> int:
    sizes = zip(mesh.mesh_dim_names or (), mesh.shape)
    return math.prod(size for name, size in sizes if name.lower() in _TENSOR_PARALLEL_NAMES)
