"""Trains a tiny model of each type, and holds its FLOPs against torch's own counter, and its counts against its batch.

python -m tests.benchmarks.model_sweep [TYPE ...]
"""

import copy
import logging
import sys
import warnings
from collections import Counter

import torch
import transformers as T

from lightning_throughput import flops_per_token
from tests.helpers import Batches, Module, fit, make_trainer, padded, step_flops
from tests.reference import reference_flops

TYPES = {
    "decoder": "apertus arcee biogpt bloom codegen cohere cohere2 dbrx deepseek_v2 deepseek_v3 ernie4_5 exaone4 falcon "
    "falcon_mamba gemma gemma2 gemma3_text glm glm4 glm4_moe gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite granitemoe "
    "helium jamba jetmoe lfm2 llama llama4_text mamba minimax mistral mixtral mpt nemotron olmo olmo2 olmoe opt "
    "persimmon phi phi3 phimoe qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next rwkv smollm3 stablelm starcoder2 xglm",
    "encoder": "albert bert camembert convbert data2vec-text deberta deberta-v2 distilbert electra ernie fnet "
    "layoutlm longformer megatron-bert mobilebert modernbert mpnet nystromformer rembert roberta roformer xlm-roberta",
    "encoder-decoder": "bart blenderbot longt5 m2m_100 marian mbart mt5 pegasus switch_transformers t5 umt5",
    "vision": "beit bit convnext convnextv2 cvt deit dinov2 focalnet mobilenet_v1 mobilenet_v2 mobilevit poolformer "
    "pvt regnet resnet segformer swin swinv2 vit",
    "video": "timesformer videomae vivit",
    "audio": "data2vec-audio hubert sew unispeech wav2vec2 wav2vec2-conformer wavlm",
    "speech to text": "speech_to_text whisper",
    "multimodal": "blip chinese_clip clip llava siglip",
}
TINY = {
    32: "hidden_size d_model n_embd dim embedding_size attention_hidden_size true_hidden_size intra_bottleneck_size "
    "intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim moe_intermediate_size ffn_hidden_size hidden_dim "
    "shared_expert_intermediate_size word_embed_proj_dim projection_dim projection_size pooler_hidden_size "
    "input_embedding_size output_embedding_size intermediate_size_mlp image_size conv_channels",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_experts_per_tok moe_top_k num_sparse_encoder_layers num_sparse_decoder_layers attn_layer_period",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_key_value_heads kv_n_heads num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim "
    "qk_rope_head_dim qk_nope_head_dim linear_num_key_heads linear_num_value_heads num_frames",
    8: "head_dim d_kv kv_channels v_head_dim kv_lora_rank q_lora_rank attention_window linear_key_head_dim "
    "linear_value_head_dim",
    1: "n_group topk_group first_k_dense_replace attn_layer_offset",
    128: "vocab_size decoder_vocab_size",
    0.0: "layerdrop encoder_layerdrop decoder_layerdrop mask_time_prob attention_dropout attention_probs_dropout_prob",
}
# Of the batch of each kind, beside its two samples.
TEXT = {"tokens": 16 + 11}
COUNTS = {"decoder": TEXT, "encoder": TEXT, "encoder-decoder": TEXT, "multimodal": TEXT, "video": {"frames": 2 * 4}}
SHRUNK = {name: size for size, names in TINY.items() for name in names.split()}
SPECIAL = {
    "whisper": {"max_source_positions": 20},
    "llava": {"image_token_index": 127, "vision_feature_layer": -1},
    "jamba": {"use_mamba_kernels": False},
    "deepseek_v2": {"num_experts_per_tok": 2, "head_dim": 4},
    "deepseek_v3": {"head_dim": 4},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "nemotron": {"num_key_value_heads": 4},
    "jetmoe": {"num_key_value_heads": 2},
    "mt5": {"decoder_start_token_id": 0},
}


def shrink(values):
    tiny = {}
    for name, value in values.items():
        if isinstance(value, dict) and name.endswith("_config"):
            value = shrink(value)
        elif name in SHRUNK and isinstance(value, (int, float)):
            value = SHRUNK[name]
        elif name.endswith("_token_id") and isinstance(value, int):
            value = min(value, 3)
        elif (
            name in ("layer_types", "no_rope_layers", "mlp_layer_types") and isinstance(value, list) and len(value) > 4
        ):
            value = value[:2]
        elif name in ("out_features", "out_indices", "stage_names", "moe_layers", "full_attn_idxs"):
            continue
        tiny[name] = value
    return tiny


def build(model_type, kind):
    default = T.AutoConfig.for_model(model_type)
    values = {**shrink(default.to_dict()), **SPECIAL.get(model_type, {})}
    if kind in ("vision", "video") and "hidden_size" in values and not hasattr(default, "intermediate_size"):
        values["hidden_size"] = default.hidden_size
    if kind in ("vision", "video") and model_type not in ("vit", "deit", "beit", "dinov2", *TYPES["video"].split()):
        values = default.to_dict()  # convolutional and pyramid models are small as they are
    config = type(default).from_dict(values)
    auto = {
        "decoder": T.AutoModelForCausalLM,
        "encoder": T.AutoModelForMaskedLM,
        "encoder-decoder": T.AutoModelForSeq2SeqLM,
    }
    return auto.get(kind, T.AutoModel).from_config(config).train()


def batch_for(kind, config):
    text = {key: value for key, value in padded([16, 11]).items() if key != "labels"}
    decoder = {"decoder_input_ids": torch.randint(4, 100, (2, 6))}
    size = getattr(getattr(config, "vision_config", config), "image_size", 64)
    size = size if isinstance(size, int) else 64
    if config.model_type == "llava":
        patches = (size // config.vision_config.patch_size) ** 2
        text["input_ids"][:, :patches] = 127
    return {
        "decoder": lambda: text,
        "encoder": lambda: text,
        "encoder-decoder": lambda: text | decoder,
        "vision": lambda: {"pixel_values": torch.randn(2, 3, size, size)},
        "video": lambda: {"pixel_values": torch.randn(2, 4, 3, size, size)},
        "audio": lambda: {"input_values": torch.randn(2, 4000)},
        "speech to text": lambda: (
            {"input_features": torch.randn((2, 80, 40) if config.model_type == "whisper" else (2, 40, 80))} | decoder
        ),
        "multimodal": lambda: text | {"pixel_values": torch.randn(2, 3, size, size)},
    }[kind]()


def loss_of(net, batch):
    cached = {"use_cache": False} if getattr(net.config, "use_cache", False) else {}
    return net(**batch, **cached)[0].float().square().mean()


def verdict(model_type, kind):
    try:
        torch.manual_seed(0)
        net = build(model_type, kind)
        batch = batch_for(kind, net.config)
        plain = copy.deepcopy(net)
        torch.manual_seed(1)
        make_trainer().fit(Module(plain, loss_of), Batches([batch] * 3))
        looped = copy.deepcopy(net)
        looped.config._experts_implementation = "eager"  # torch's counter has no grouped matmul
        expected = reference_flops(lambda: loss_of(looped, batch).backward())
    except Exception as error:
        return "not built", repr(error)[:150]
    torch.manual_seed(1)
    run = fit(Module(net, loss_of), [batch] * 3)
    if not all(torch.equal(a, b) for a, b in zip(net.state_dict().values(), plain.state_dict().values())):
        return "FAULT", "the weights differ"
    counts = {
        name: run.summary.totals[name] / 3 for name in ("samples", "tokens", "frames") if name in run.summary.totals
    }
    if counts != {"samples": 2, **COUNTS.get(kind, {})}:
        return "FAULT", f"it counted {counts}"
    if not run.log["seen/flops"]:
        return ("absent", run.warnings[0]) if run.warnings else ("FAULT", "no FLOPs, and no message")
    rates = run.summary.rates
    square = rates["throughput/device/mfu_palm"] / rates["throughput/device/mfu"] if run.summary.measured_steps else 1
    error = step_flops(run)[-1] * square / expected - 1
    note = f"{error:+.3%}"
    if kind in ("decoder", "encoder"):
        try:
            note += f", flops_per_token {flops_per_token(net.config, 16) * 32 / step_flops(run)[-1] - 1:+.2%}"
        except ValueError as refusal:
            note += f", flops_per_token refused: {refusal}"
    return "right" if abs(error) < 0.005 else "FAULT", note


def main(only):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    tally = Counter()
    for kind, names in TYPES.items():
        for name in names.split():
            if not only or name in only:
                outcome, note = verdict(name, kind)
                tally[outcome] += 1
                print(f"{kind:16}{name:22}{outcome:11}{note}", flush=True)
    print(f"transformers {T.__version__}, torch {torch.__version__}:", dict(tally))


if __name__ == "__main__":
    main(sys.argv[1:])
