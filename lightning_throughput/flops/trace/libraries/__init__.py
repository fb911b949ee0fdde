"""The formulas, one file for each library. Importing a file registers its formulas, and imports no library."""

from lightning_throughput.flops.trace.libraries import (  # noqa: F401
    apex,
    bitsandbytes,
    causal_conv1d,
    cut_cross_entropy,
    flash_attn,
    flash_linear_attention,
    liger,
    mamba_ssm,
    megablocks,
    pytorch,
    torchao,
    torchvision,
    transformer_engine,
    transformers,
    xformers,
)
