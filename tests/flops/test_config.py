import pytest
import torch
import transformers as T

from lightning_throughput import flops_per_token
from tests import models as M
from tests.flops.test_models import wav2vec2
from tests.models import causal_pairs, llama_flops
from tests.reference import reference_flops


def close(value):
    return pytest.approx(value, rel=M.ROTARY)


def test_llama_70b():
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    config = T.LlamaConfig(**sizes, num_hidden_layers=80, vocab_size=128256, max_position_embeddings=8192)
    weights = 80 * (2 * 8192 * 8192 + 2 * 8192 * 1024 + 3 * 8192 * 28672) + 8192 * 128256
    state = torch.get_rng_state()
    assert flops_per_token(config, 8192) == close(6 * weights + 12 * 80 * 8192 * 8193 / 2)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("length", [3, 16, 100_000])
def test_a_sliding_window(length):
    config = T.MistralConfig(**M.DECODER, sliding_window=4)
    assert flops_per_token(config, length) == close(llama_flops(length, causal_pairs(length, 4)) / length)


def test_only_routed_experts_count():
    config = T.MixtralConfig(**M.DECODER, num_local_experts=8, num_experts_per_tok=2)
    assert flops_per_token(config, 16) == close(llama_flops(16, causal_pairs(16), 2 * M.MLP + 8 * M.WIDTH) / 16)


def test_frozen_weights_take_no_gradient():
    config, attention = T.LlamaConfig(**M.DECODER), M.PAIR * causal_pairs(16) / 16
    layer, head = M.PROJECTIONS + M.MLP, M.WIDTH * M.VOCAB
    assert flops_per_token(config, 16, frozen=True) == close(4 * (2 * layer + head) + attention)
    assert flops_per_token(config, 16, frozen="lm_head") == close(12 * layer + 4 * head + attention)
    # Backward stops at the second layer, so half of the attention runs only forward.
    expected = (2 + 6) * layer + 6 * head + attention * (1 + 3) / 6
    assert flops_per_token(config, 16, frozen=["embed_tokens", "layers.0"]) == close(expected)


def test_adapters_on_a_frozen_model():
    per_token = flops_per_token(T.LlamaConfig(**M.DECODER), 16, lora={"down_proj": 4})
    assert per_token == close(M.lora_flops(16, causal_pairs(16)) / 16)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frozen": "proj"}, "no module named 'proj'"),
        ({"lora": {"mlp": 4}}, "no linear layer"),
        ({"lora": {"q_proj": 0}}, "rank of q_proj"),
        ({"lora": 16}, "names of layers"),
    ],
)
def test_bad_descriptions_of_what_trains(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        flops_per_token(T.LlamaConfig(**M.DECODER), 16, **options)


def test_gpt2():
    assert flops_per_token(T.GPT2Config(), 1024) == close(
        6 * (12 * 12 * 768**2 + 768 * 50257) + 12 * 12 * 768 * 1025 / 2
    )


def test_bert_attends_both_ways():
    weights = 12 * 12 * 768**2 + 768**2 + 768 * 30522
    assert flops_per_token(T.BertConfig(), 128) == close(6 * weights + 12 * 12 * 768 * 128)


def test_the_tokens_of_a_vision_transformer_are_its_patches():
    patching, pooler = 4 * 196 * 768**2, 2 * 768**2  # pixels take no gradient, and the pooler is not trained
    per_token = 6 * 12 * 12 * 768**2 + 12 * 12 * 768 * 197
    assert flops_per_token(T.ViTConfig(), 197) == close(per_token + (patching + pooler) / 197)


def test_whisper_pays_for_its_whole_window_of_sound():
    width, source, target = 384, 1500, 64
    convolutions = 4 * 80 * width * 3 * 2 * source + 6 * 3 * width**2 * source
    weights = 4 * width**2 * ((12 + 2) * source + 14 * target) + width * 51865 * target
    pairs = source**2 + source * target + causal_pairs(target)
    expected = convolutions + 6 * weights + 4 * 12 * width * pairs
    assert flops_per_token(T.WhisperConfig(), target) == close(expected / target)


def test_the_tokens_of_wav2vec2_are_its_frames():
    config = wav2vec2(architectures=["Wav2Vec2Model"]).config
    net, sound = T.Wav2Vec2Model(config).eval(), torch.zeros(1, 1020)  # which strides of 5, 2 and 2 make 50 frames
    expected = reference_flops(lambda: net(sound)[0].sum().backward())
    assert flops_per_token(config, 50) == close(expected / 50)


def test_an_encoder_decoder():
    weights = 12 * (12 + 16) * 1024**2 + 1024 * 50265
    assert flops_per_token(T.BartConfig(), 64) == close(6 * weights + 12 * 12 * 1024 * (64 + 64 + 65 / 2))


@pytest.mark.parametrize(
    ("config", "length", "message"),
    [
        ({"hidden_size": 8}, 8, "transformers config"),
        (T.GPT2Config(), 0, "seq_len"),
        (T.ResNetConfig(), 8, "tokens"),
        (T.ViTConfig(num_hidden_layers=1), 8, "197"),
    ],
)
def test_bad_input(config, length, message):
    with pytest.raises((TypeError, ValueError), match=message):
        flops_per_token(config, length)
