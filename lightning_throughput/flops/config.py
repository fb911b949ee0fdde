"""FLOPs a token from a transformers config: the model runs without weights under the observer's own prices."""

import copy
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lightning_throughput._torch import dispatch, operators
from lightning_throughput.flops.trace.observer import Observer
from lightning_throughput.flops.trace.work import CAUSAL, FULL, Band
from lightning_throughput.options import check_integer

_LARGEST_REAL_TENSOR = 2**26  # elements: a mask of up to 8,192 squared is built and read


def flops_per_token(
    config: Any, seq_len: int, *, frozen: bool | str | Iterable[str] = False, lora: Mapping[str, int] | None = None
) -> float:
    """Model FLOPs of training, forward and backward, for each token of a row of `seq_len`, as `mfu` counts them.

    An encoder-decoder has a source and a target of that length. A multimodal model is given text only. The tokens
    of a vision transformer are its patches, those of wav2vec2 its frames, and those of Whisper its target.

    `frozen` names the modules whose weights get no gradient, as in `["embed_tokens", "layers.0"]`. True freezes every
    weight matrix, with backward still passing through all layers. `lora` gives the rank of the adapter on each linear
    layer, as in `{"q_proj": 16, "v_proj": 16}`, and freezes all else.
    """
    import transformers

    check_integer("seq_len", seq_len, least=1)
    if not isinstance(config, transformers.PretrainedConfig):
        raise TypeError(f"config must be a transformers config, not {type(config).__name__}")
    if lora is not None and not isinstance(lora, Mapping):
        raise TypeError(f"lora must map the names of layers to ranks, as in {{'q_proj': 16}}, not {lora!r}")
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
        model = _without_weights(copy.deepcopy(config), transformers)
        if lora:
            _add_adapters(model, lora)
        else:
            _freeze(model, frozen)
        inputs = _inputs(model, config, seq_len)
        observer = Observer()
        try:
            with _Weightless(), dispatch.watching(observer), _FusedAttention(observer, config):
                loss = model(**inputs)[0].sum()
                if loss.requires_grad:
                    loss.backward()
        except Exception as error:
            raise ValueError(
                f"{type(model).__name__} cannot run on {seq_len} tokens without weights: {error!r}"
            ) from error
    if hidden := observer.unpriced:
        raise ValueError(f"the work of {hidden[0]} in {type(model).__name__} cannot be priced")
    lengths = {work.attention.queries for work in observer.works if work.attention}
    if "pixel_values" in inputs and seq_len not in lengths:
        own = f"its tokens number {max(lengths)}" if lengths else "it has no sequence of tokens"
        raise ValueError(f"seq_len is {seq_len}, but {type(model).__name__} takes pictures of one size, and {own}")
    return sum(work.flops for work in observer.works) / seq_len


def _inputs(model: Any, config: Any, seq_len: int) -> dict[str, torch.Tensor]:
    ids = torch.ones(1, seq_len, dtype=torch.int64, device="cpu")
    target = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    name = model.main_input_name
    if name == "pixel_values" and isinstance(size := getattr(config, "image_size", None), int):
        frames = [config.num_frames] if hasattr(config, "num_frames") else []
        shape = [*frames, config.num_channels, size, size]
    elif name == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shape = [config.num_mel_bins, 2 * config.max_source_positions]  # Whisper's window, which a stride halves
    elif name == "input_values" and hasattr(config, "conv_kernel"):
        shape = [seq_len]
        for kernel, stride in zip(config.conv_kernel[::-1], config.conv_stride[::-1]):
            shape = [(shape[0] - 1) * stride + kernel]
    else:
        return {"input_ids": ids, **target}
    return {name: _ghost(torch.empty(1, *shape, device="meta")), **target}


def _without_weights(config: Any, transformers: Any) -> torch.nn.Module:
    config.use_cache = config.get_text_config().use_cache = False
    config._experts_implementation = "eager"  # a grouped matmul insists on real strides
    # Evaluation mode switches off layer drop, router noise and dropout, and changes no matmul.
    with torch.device("meta"):
        model = _model_class(config, transformers)(config).eval()
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            is_weight = isinstance(tensor, torch.nn.Parameter)
            setattr(
                module, name, torch.nn.Parameter(_ghost(tensor), tensor.requires_grad) if is_weight else _ghost(tensor)
            )
    return model


def _freeze(model: torch.nn.Module, frozen: bool | str | Iterable[str]) -> None:
    if isinstance(frozen, bool):
        for weight in model.parameters():
            if frozen and weight.ndim > 1:  # norms still train, at no cost, and so draw backward through every layer
                weight.requires_grad_(False)
        return
    for name in [frozen] if isinstance(frozen, str) else frozen:
        for module in _modules_named(model, name):
            module.requires_grad_(False)


def _add_adapters(model: torch.nn.Module, ranks: Mapping[str, int]) -> None:
    model.requires_grad_(False)
    for name, rank in ranks.items():
        check_integer(f"the rank of {name}", rank, least=1)
        for module in _modules_named(model, name):
            if getattr(getattr(module, "weight", None), "ndim", 0) != 2 or isinstance(module, torch.nn.Embedding):
                raise ValueError(f"lora names {name!r}, which is a {type(module).__name__} and no linear layer")
            module.register_forward_hook(partial(_with_adapter, rank))


def _with_adapter(rank: int, module: torch.nn.Module, args: Any, out: torch.Tensor) -> torch.Tensor:
    x = args[0]
    down, up = (
        _ghost(torch.empty(shape, dtype=x.dtype, device="meta")).requires_grad_()
        for shape in ((x.shape[-1], rank), (rank, out.shape[-1]))
    )
    return out + x @ down @ up


def _modules_named(model: torch.nn.Module, name: str) -> list[torch.nn.Module]:
    """Those whose path ends so, which is how PEFT reads `target_modules`."""
    found = [module for path, module in model.named_modules() if f".{path}".endswith(f".{name}")]
    if not found:
        raise ValueError(f"{type(model).__name__} has no module named {name!r}")
    return found


def _model_class(config: Any, transformers: Any) -> Any:
    """The config's own architecture, or else its language model."""
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    heads = ["SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM", "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM"]
    for head in heads[3:] if getattr(config, "is_decoder", False) else heads:
        if type(config) in (mapping := getattr(transformers, f"MODEL_FOR_{head}_MAPPING", {})):
            return mapping[type(config)]
    if type(config) not in transformers.MODEL_MAPPING:
        raise ValueError(f"transformers has no model for {type(config).__name__}")
    return lambda config: transformers.AutoModel.from_config(config)


def _ghost(like: torch.Tensor) -> torch.Tensor:
    """Zeros of the right shape, in one element of memory. Unlike on the meta device, their values can be read."""
    return torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape)


def _is_ghost(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 1 and not any(stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1)


class _Weightless(dispatch.DispatchMode):
    """Works out only the shapes of activations. Masks, positions and routing are small, and are computed for real."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = operators.tensors_in([*args, *kwargs.values()])
        ghosts = [tensor for tensor in inputs if _is_ghost(tensor)]
        in_place = operators.name_of(func).endswith("_") or "out" in kwargs
        if in_place and _is_ghost(target := kwargs.get("out", args[0])):
            return target
        if operators.is_view(func) and not ghosts:
            return func(*args, **kwargs)
        try:
            meta_args, meta_kwargs = operators.tree_map(_on_meta, (args, kwargs))
            shapes = func(*meta_args, **meta_kwargs)
        except Exception:  # its shape depends on values, or it has no meta kernel
            return func(*operators.tree_map(_solid, args), **kwargs)
        outputs = operators.tensors_in(shapes)
        only_shapes = any(tensor.is_floating_point() for tensor in ghosts) or any(
            tensor.numel() > _LARGEST_REAL_TENSOR for tensor in (*outputs, *ghosts)
        )
        if in_place or not only_shapes:
            return func(*args, **kwargs)
        if operators.name_of(func) == "topk":  # a token's experts must differ, for some routers to count them all
            axis = args[2] if len(args) > 2 else -1
            chosen = torch.arange(args[1], device="cpu").expand(shapes[1].movedim(axis, -1).shape)
            return _ghost(shapes[0]), chosen.movedim(-1, axis).contiguous()
        return operators.tree_map(_stand_in, shapes)


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


def _solid(value: Any) -> Any:
    """Some real kernels refuse a ghost's strides."""
    if isinstance(value, torch.Tensor) and _is_ghost(value) and value.numel() <= _LARGEST_REAL_TENSOR:
        return value.contiguous()
    return value


def _stand_in(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_floating_point() or value.numel() > _LARGEST_REAL_TENSOR:
        return _ghost(value)
    return torch.zeros(value.shape, dtype=value.dtype, device="cpu")


class _FusedAttention(TorchFunctionMode):
    """Prices SDPA as the fused kernel of a GPU, where the CPU might write it out."""

    def __init__(self, observer: Observer, config: Any) -> None:
        super().__init__()
        self._observer = observer
        self._window = getattr(config.get_text_config(), "sliding_window", None)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.nn.functional.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        named = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args)) | (kwargs or {})
        q, k, v, mask = named["query"], named["key"], named["value"], named.get("attn_mask")
        band = CAUSAL if named.get("is_causal") else FULL
        if mask is not None and _is_ghost(mask) and mask.numel() > _LARGEST_REAL_TENSOR:
            if not self._window:
                raise ValueError("its attention mask is too large to read at this length")
            band, mask = Band(self._window - 1, 0), None  # transformers builds a mask only for the windowed layers
        passes = 3 if any(x.requires_grad for x in (q, k, v)) else 1
        with dispatch.unwatched():
            self._observer.works += self._observer.attention.dense(q, k, v, mask, band, passes)
        return (q.sum(-1, keepdim=True) + k.sum() + v.sum()).expand(*q.shape[:-1], v.shape[-1])
