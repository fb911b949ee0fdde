"""Real architectures: right FLOPs, and training that is the same bit for bit."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers as T
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode

from tests import models as M
from tests.helpers import Batches, Module, fit, flops_of, make_trainer, packed, padded, step_flops, tokens
from tests.models import causal_pairs, checkpointed, llama, llama_flops, lm_loss, lora, mixtral, own_loss, wav2vec2
from tests.reference import reference_flops

BATCH = tokens(2, 16)
LLAMA = llama_flops(32, 2 * causal_pairs(16))


def close(value, rel=M.ROTARY):
    return pytest.approx(value, rel=rel)


def test_llama():
    flops = flops_of(llama(), lm_loss, BATCH)
    assert (flops.model, flops.palm) == close((LLAMA, llama_flops(32, 2 * 256)))


@pytest.mark.parametrize("left", [False, True])
def test_useful_flops_are_those_of_the_rows_at_their_real_lengths(left):
    flops = flops_of(llama(), lm_loss, padded([16, 5], left=left))
    assert flops.model == close(LLAMA)
    assert flops.useful == close(llama_flops(21, causal_pairs(16) + causal_pairs(5)))


def test_a_sliding_window():
    net = T.MistralForCausalLM(T.MistralConfig(**M.DECODER, sliding_window=4))
    assert flops_of(net, lm_loss, BATCH).model == close(llama_flops(32, 2 * causal_pairs(16, 4)))


@pytest.mark.skipif(not M.masks_documents(), reason="this transformers lets attention cross the documents of a row")
def test_packed_rows():
    rows = [[4, 12], [8, 8], [1, 2, 13], [16], [5, 5, 6]]
    run = fit(Module(llama(), lm_loss), [packed(row) for row in rows])
    assert step_flops(run) == close([llama_flops(16, sum(map(causal_pairs, row))) for row in rows])


def test_mixtral():
    expected = llama_flops(32, 2 * causal_pairs(16), mlp=2 * M.MLP + 4 * M.WIDTH)
    assert flops_of(mixtral(), lm_loss, BATCH).model == close(expected)


def test_lora():
    assert flops_of(lora(), lm_loss, BATCH).model == close(M.lora_flops(32, 2 * causal_pairs(16)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers(reentrant):
    flops = flops_of(checkpointed(reentrant), lm_loss, BATCH)
    # Without reentry, the second forward stops once it has the input of each layer's last matmul.
    again = M.PROJECTIONS + M.MLP - (0 if reentrant else M.INNER * M.WIDTH)
    assert flops.model == close(LLAMA)
    assert flops.hardware == close(LLAMA + 2 * 32 * M.LAYERS * again + M.PAIR / 3 * 2 * causal_pairs(16))


def unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return UNet2DModel(block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4, **blocks)


def resnet():
    return T.ResNetForImageClassification(T.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 32], depths=[1, 1, 1]))


def t5():
    sizes = {"d_model": 32, "d_ff": 64, "d_kv": 8, "num_heads": 4, "num_layers": 2, "vocab_size": 100}
    return T.T5ForConditionalGeneration(T.T5Config(**sizes, decoder_start_token_id=0))


def whisper():
    sides = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = T.WhisperConfig(vocab_size=100, d_model=16, num_mel_bins=8, max_source_positions=10, **sides, **ids)
    return T.WhisperForConditionalGeneration(config)


IMAGES = {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}
TARGETS = torch.randint(1, 100, (2, 6))
ZOO = {
    "gpt2": (lambda: T.GPT2LMHeadModel(T.GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=100)), lm_loss, BATCH),
    "bert": (lambda: T.BertForMaskedLM(T.BertConfig(**M.SIZES)), lm_loss, padded([16, 9])),
    "llama": (llama, lm_loss, padded([16, 9])),
    "mixtral": (mixtral, lm_loss, BATCH),
    "lora": (lora, lm_loss, BATCH),
    "checkpointed": (checkpointed, lm_loss, BATCH),
    "mamba": (lambda: T.MambaForCausalLM(T.MambaConfig(**M.SIZES, state_size=4)), lm_loss, BATCH),
    "t5": (t5, own_loss, {**padded([16, 9]), "labels": TARGETS}),
    "whisper": (whisper, own_loss, {"input_features": torch.randn(2, 8, 20), "labels": TARGETS}),
    "wav2vec2": (wav2vec2, own_loss, {"input_values": torch.randn(2, 800), "labels": TARGETS}),
    "vit": (lambda: T.ViTForImageClassification(T.ViTConfig(**M.SIZES, image_size=32, patch_size=8)), own_loss, IMAGES),
    "resnet": (resnet, own_loss, IMAGES),
    "unet": (unet, lambda net, x: net(x + torch.randn_like(x), 5).sample.square().mean(), torch.randn(2, 3, 8, 8)),
}
RECURRENT = {"lstm": (lambda: nn.LSTM(4, 8, 2, dropout=0.1), lambda net, x: net(x)[0].sum(), torch.randn(5, 3, 4))}


@pytest.mark.parametrize("name", [name for name in ZOO if name not in ("mixtral", "checkpointed")])
def test_flops_match_an_independent_count(name):
    build, step, batch = ZOO[name]
    net = build()
    assert flops_of(net, step, batch).palm == close(reference_flops(lambda: step(net, batch).backward()))


def assert_untouched(module, batches, **trainer):
    results = []
    for train in (lambda m: make_trainer(**trainer).fit(m, Batches(batches)), lambda m: fit(m, batches, trainer)):
        torch.manual_seed(1)
        train(twin := copy.deepcopy(module))
        results.append((twin.state_dict(), torch.get_rng_state()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert _get_current_dispatch_mode() is None


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("name", ZOO | RECURRENT)
def test_training_is_untouched(name, precision):
    if (name, precision) == ("lstm", "bf16-mixed") and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("this CPU has no bfloat16 LSTM")
    build, step, batch = (ZOO | RECURRENT)[name]
    assert_untouched(Module(build(), step), [batch] * 3, precision=precision)


@torch.library.custom_op("tests::vmapped_linear", mutates_args=())
def vmapped_linear(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.vmap(lambda row: row * 2)(F.linear(x, weight)).float()


def test_kernels_keep_autocast_vmap_and_conjugation():
    def step(net, x):
        pseudo_inverse = torch.linalg.pinv(torch.complex(x, x.flip(0)))
        return (net(x) * vmapped_linear(x, x) * pseudo_inverse.imag).sum()

    assert_untouched(Module(nn.Linear(4, 4), step), [torch.randn(4, 4)] * 2, precision="bf16-mixed")


class Gan(Module):
    def __init__(self, generator_every):
        super().__init__(nn.ModuleList(nn.Linear(16, 16, bias=False) for _ in range(2)))
        self.automatic_optimization, self.generator_every = False, generator_every

    def training_step(self, batch, batch_idx):
        (generator, critic), optimizers = self.net, self.optimizers()
        fake = generator(torch.randn(4, 16)).detach().requires_grad_()
        (gradient,) = torch.autograd.grad(critic(fake).sum(), fake, create_graph=True)
        self.update(optimizers[1], gradient.square().sum())
        if batch_idx % self.generator_every == self.generator_every - 1:
            self.update(optimizers[0], critic(generator(torch.randn(4, 16))).sum())

    def update(self, optimizer, loss):
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()

    def on_train_batch_end(self, *_):
        self.log("loss", 1.0)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=1e-3) for part in self.net]


def test_a_gan_with_a_gradient_penalty():
    run = fit(Gan(1), [torch.zeros(4, 1)] * 10)
    assert step_flops(run) == [(4 + 5) * 2_048] * 10
    assert run.log["seen/samples"][-1] == 40
    assert run.log.steps("seen/samples") == run.log.steps("loss") == list(range(10))
    assert_untouched(Gan(1), [torch.zeros(4, 1)] * 3)


def test_a_generator_that_trains_every_fifth_step():
    run = fit(Gan(5), [torch.zeros(4, 1)] * 200, {"log_every_n_steps": 50})
    assert run.summary.totals["flops"] == (200 * 4 + 40 * 5) * 2_048
    assert run.summary.observed_steps <= 12


def test_an_observed_step_holds_no_tensor_alive():
    alive = []

    def step(net, batch):
        mask = torch.ones(16, 16).tril().log()
        hidden = net(torch.ones(1, 2, 16, 8))
        with torch.no_grad():
            out = F.scaled_dot_product_attention(hidden, hidden, hidden, attn_mask=mask)
        references = [weakref.ref(tensor.untyped_storage()) for tensor in (mask, hidden, out)]
        del mask, hidden, out
        alive.extend(reference() is not None for reference in references)

    fit(Module(nn.Linear(8, 8), step), [BATCH] * 2)
    assert alive == [False] * 6


@pytest.mark.parametrize("error", [StopIteration, ZeroDivisionError])
def test_the_observer_is_never_left_on(error):
    def step(net, batch):
        raise error

    before = dict(vars(torch.Tensor))
    try:
        fit(Module(step=step), [BATCH] * 2)
    except ZeroDivisionError:
        assert error is ZeroDivisionError
    assert _get_current_dispatch_mode() is None
    assert vars(torch.Tensor).keys() == before.keys()
