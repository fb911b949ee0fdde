"""Which device this rank really uses, and the peak to hold it against."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from lightning_throughput.hardware.measure import measure_peak
from lightning_throughput.hardware.peaks import Peak, rated_peak


@dataclass(frozen=True)
class Device:
    """What is known of the device that a rank trains on."""

    name: str
    peak: Peak | None = None
    peak_source: str = "rated"
    nvml_handle: Any = None  # None for a MIG slice too, whose power and clocks are those of the whole card
    tensor_cores: bool = False


def find_device(device: torch.device, peak_flops: float | str | None, bf16_on_cpu: bool) -> Device:
    found = _identify(device)
    if peak_flops == "measure":
        return replace(found, peak=measure_peak(device, bf16_on_cpu), peak_source="measured")
    return replace(found, peak=Peak(float(peak_flops)), peak_source="given") if peak_flops else found


def _identify(device: torch.device) -> Device:
    if device.type != "cuda":
        return Device(device.type.upper())
    properties = torch.cuda.get_device_properties(device)
    name, handle = _ask_nvml(str(properties.uuid)) or (properties.name, None)
    if " MIG " in properties.name:  # NVML may answer with the whole card
        name, handle = properties.name, None
    peak = rated_peak(name, properties.multi_processor_count)
    return Device(name, peak, nvml_handle=handle, tensor_cores=peak is not None or "RTX" in name)


def _ask_nvml(uuid: str) -> tuple[str, Any] | None:
    """Look up by UUID, since NVML's indices ignore CUDA_VISIBLE_DEVICES. ROCm and some containers have no NVML."""
    for prefix in ("GPU-", "MIG-"):
        with suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(prefix + uuid)
            return pynvml.nvmlDeviceGetName(handle), handle
    return None
