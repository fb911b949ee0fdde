"""torchvision's operators."""

from lightning_throughput.flops.trace import matmuls
from lightning_throughput.flops.trace.registry import Call, light, operator
from lightning_throughput.flops.trace.work import Work

light("torchvision", "*nms", "*roi_align*", "*roi_pool*", "box_iou*")


@operator("torchvision", "deform_conv2d", "_deform_conv2d_backward")
def deformable_convolution(call: Call) -> list[Work]:
    """As a plain convolution, with one offset for each output position. Backward always gives both gradients."""
    weight, offset = call.named["weight"], call.named["offset"]
    batch, _, height, width = offset.shape
    passes = 2 if "backward" in call.name else 1
    flops = 2 * weight.numel() * batch * height * width * passes
    return [Work(flops, (batch, height, width), convolution=True, bits=matmuls.bits_of(weight))]
