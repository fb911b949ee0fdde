"""The callback, with default arguments, in real libraries on small made-up data, against independent counts.

python -m tests.benchmarks.libraries [case ...]

It needs an environment of its own: pip install . torchvision litgpt trl torch_geometric monai pytorch-forecasting

Counts come from the made-up data itself. FLOPs come from torch's own counter, over a second run with the same seeds and
no callback. Both runs write attention out as matmuls, so that the two count it alike.
"""

import random
from collections import Counter

import lightning.pytorch as L
import torch
import torch.nn.functional as F
import transformers as T
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.data import DataLoader

from lightning_throughput import ThroughputMFUCallback
from tests import models as M
from tests.benchmarks.table import print_table
from tests.helpers import Batches, Module, make_trainer, our_warnings, padded
from tests.reference import reference_flops

STEPS = 40
UNITS = ("samples", "tokens", "padding_tokens", "loss_tokens", "frames")
CASES = {}


def case(name):
    """A case takes a `Counter` of the true counts, which it fills, and returns the module and its loader."""
    return lambda build: CASES.setdefault(name, build)


def litgpt_config(kind, **changes):
    return kind(block_size=256, vocab_size=500, padding_multiple=64, n_layer=2, n_head=4, n_embd=32, **changes)


@case("litgpt, pre-training")
def litgpt_pretraining(truth):
    from litgpt import GPT, Config
    from litgpt.utils import chunked_cross_entropy

    def step(model, block):
        return chunked_cross_entropy(model(block[:, :64].contiguous().long()), block[:, 1:65].contiguous().long())

    truth.update(samples=4 * STEPS, tokens=256 * STEPS, loss_tokens=256 * STEPS)
    return Module(GPT(litgpt_config(Config)), step), DataLoader(torch.randint(500, (4 * STEPS, 65)).int(), 4)


@case("litgpt, LoRA fine-tuning")
def litgpt_finetuning(truth):
    from litgpt.data.base import get_sft_collate_fn
    from litgpt.lora import GPT, Config, mark_only_lora_as_trainable
    from litgpt.utils import chunked_cross_entropy

    def step(model, batch):
        logits = model(batch["input_ids"], lm_head_chunk_size=128)
        logits[-1] = logits[-1][..., :-1, :]
        return chunked_cross_entropy(logits, batch["labels"][..., 1:])

    samples = []
    for _ in range(STEPS):
        lengths = [random.randint(12, 200) for _ in range(4)]
        for length in lengths:
            ids, prompt = torch.randint(1, 500, (length,)), random.randint(2, 8)
            labels = ids.masked_fill(torch.arange(length) < prompt, -100)
            counts = {"raw": length, "raw_plus_prompt_template": length}
            samples.append({"input_ids": ids, "labels": labels, "token_counts": counts})
            truth.update(samples=1, tokens=length, padding_tokens=max(lengths) - length, loss_tokens=length - prompt)
    model = GPT(litgpt_config(Config, lora_r=2, lora_query=True, lora_value=True))
    mark_only_lora_as_trainable(model)
    return Module(model, step), DataLoader(samples, 4, collate_fn=get_sft_collate_fn())


@case("DPO on a Llama, with TRL's collator")
def dpo(truth):
    from trl.trainer.dpo_trainer import DataCollatorForPreference
    from trl.trainer.utils import selective_log_softmax

    def scores(model, batch):
        logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
        per_token = selective_log_softmax(logits[:, :-1], batch["input_ids"][:, 1:])
        per_token[batch["completion_mask"][:, 1:] == 0] = 0.0
        chosen, rejected = per_token.sum(1).chunk(2)
        return chosen - rejected

    def step(models, batch):
        with torch.no_grad():
            reference = scores(models[1], batch)
        return -F.logsigmoid(0.1 * (scores(models[0], batch) - reference)).mean()

    pairs = []
    for _ in range(STEPS):
        rows = []
        for _ in range(2):
            prompt, *answers = ([random.randint(1, 99)] * random.randint(3, 20) for _ in range(3))
            pairs.append({"prompt_ids": prompt, "chosen_ids": answers[0], "rejected_ids": answers[1]})
            rows += [len(prompt) + len(answer) for answer in answers]
            truth.update(samples=1, loss_tokens=sum(map(len, answers)))
        truth.update(tokens=sum(rows), padding_tokens=4 * max(rows) - sum(rows))
    models = torch.nn.ModuleList([M.llama(), M.llama().requires_grad_(False)])
    return Module(models, step), DataLoader(pairs, 2, collate_fn=DataCollatorForPreference(pad_token_id=0))


@case("GRPO on a Llama")
def grpo(truth):
    from trl.trainer.utils import selective_log_softmax

    def step(model, batch):
        options = {"do_sample": True, "num_return_sequences": 4, "max_new_tokens": 16, "use_cache": True}
        ids = model.generate(**batch, **options, pad_token_id=0, eos_token_id=list(range(1, 12)))
        completions = ids[:, 8:]
        has_ended = ((completions >= 1) & (completions < 12)).cumsum(1)
        is_kept = F.pad(has_ended, (1, -1)) == 0
        mask = torch.cat([batch["attention_mask"].repeat_interleave(4, 0), is_kept.long()], 1)
        logits = model(ids, attention_mask=mask, logits_to_keep=completions.shape[1] + 1).logits[:, :-1]
        scores = selective_log_softmax(logits, completions)
        rewards = is_kept.sum(1).float().view(2, 4)
        advantages = (rewards - rewards.mean(1, keepdim=True)).view(-1, 1)
        per_token = -(scores - scores.detach()).exp() * advantages
        truth.update(samples=2, tokens=int(mask.sum()), padding_tokens=int((mask == 0).sum()))
        truth.update(loss_tokens=int(is_kept.sum()))
        return ((per_token * is_kept).sum(1) / is_kept.sum(1)).mean()

    prompts = [padded([8, random.randint(3, 8)], left=True) for _ in range(STEPS)]
    return Module(M.llama(), step), Batches([{k: p[k] for k in ("input_ids", "attention_mask")} for p in prompts])


def detection(truth, build):
    def example():
        corners = torch.rand(random.randint(1, 4), 2) * 20
        target = {"boxes": torch.cat([corners, corners + 15], 1), "labels": torch.ones(len(corners)).long()}
        return torch.rand(3, random.randint(40, 90), random.randint(40, 90)), target

    truth.update(samples=2 * STEPS)
    loader = DataLoader([example() for _ in range(2 * STEPS)], 2, collate_fn=lambda rows: tuple(zip(*rows)))
    return Module(build(num_classes=2, min_size=64, max_size=128), lambda net, b: sum(net(*b).values())), loader


def small_backbone(**options):
    from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

    return resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5, **options)


@case("torchvision, RetinaNet")
def retinanet(truth):
    from torchvision.models.detection import RetinaNet
    from torchvision.ops.feature_pyramid_network import LastLevelP6P7

    backbone = small_backbone(returned_layers=[2, 3, 4], extra_blocks=LastLevelP6P7(256, 256))
    return detection(truth, lambda **options: RetinaNet(backbone, **options))


@case("torchvision, Faster R-CNN")
def faster_rcnn(truth):
    from torchvision.models.detection import FasterRCNN

    return detection(truth, lambda **options: FasterRCNN(small_backbone(), rpn_post_nms_top_n_train=40, **options))


@case("PyTorch Geometric, GAT and GCN")
def geometric(truth):
    from torch_geometric import data, loader, nn

    def graph():
        nodes = random.randint(5, 40)
        edges = torch.randint(nodes, (2, random.randint(10, 120)))
        return data.Data(x=torch.randn(nodes, 8), edge_index=edges, y=torch.tensor([random.randint(0, 1)]))

    def step(net, batch):
        hidden = net[1](net[0](batch.x, batch.edge_index).relu(), batch.edge_index)
        return F.cross_entropy(net[2](nn.global_mean_pool(hidden, batch.batch)), batch.y)

    truth.update(samples=8 * STEPS - 3)
    net = torch.nn.ModuleList([nn.GATConv(8, 8, heads=2), nn.GCNConv(16, 16), torch.nn.Linear(16, 2)])
    return Module(net, step), loader.DataLoader([graph() for _ in range(8 * STEPS - 3)], 8)


@case("pytorch-forecasting, Temporal Fusion Transformer")
def forecasting(truth):
    import pandas as pd
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    table = pd.DataFrame(
        {"store": str(store), "day": day, "weekday": str(day % 7), "sales": random.random()}
        for store in range(4)
        for day in range(109)
    )
    windows = TimeSeriesDataSet(
        table,
        "day",
        "sales",
        ["store"],
        max_encoder_length=24,
        max_prediction_length=6,
        static_categoricals=["store"],
        time_varying_known_categoricals=["weekday"],
        time_varying_unknown_reals=["sales"],
    )
    truth.update(samples=4 * (109 - 30 + 1))
    return TemporalFusionTransformer.from_dataset(windows, hidden_size=8), windows.to_dataloader(batch_size=8)


@case("MONAI, a 3-D U-Net on two crops of each volume")
def monai_unet(truth):
    from monai import data, losses, networks, transforms

    volumes = [{"image": torch.randn(3, 20, 20, 20), "label": torch.ones(1, 20, 20, 20)} for _ in range(2 * STEPS)]
    crops = transforms.RandSpatialCropSamplesd(["image", "label"], 16, num_samples=2)
    loss = losses.DiceLoss(to_onehot_y=True, softmax=True)
    truth.update(samples=4 * STEPS)
    module = Module(networks.nets.UNet(3, 3, 2, (4, 8, 16), (2, 2)), lambda net, b: loss(net(b["image"]), b["label"]))
    return module, data.DataLoader(data.Dataset(volumes, crops), batch_size=2)


@case("wav2vec2, with layer drop")
def wav2vec2(truth):
    def batch():
        waveforms = [torch.randn(random.randint(1000, 4000)).numpy() for _ in range(3)]
        labels = padded([random.randint(2, 8) for _ in range(3)])["labels"]
        truth.update(samples=3, loss_tokens=int((labels != -100).sum()))
        return {**extract(waveforms, sampling_rate=16000, padding=True, return_tensors="pt"), "labels": labels}

    extract = T.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    return Module(M.wav2vec2(layerdrop=0.1), M.own_loss), Batches([batch() for _ in range(STEPS)])


def train(build, *callbacks):
    L.seed_everything(0, verbose=False)
    truth = Counter()
    module, loader = build(truth)
    trainer = make_trainer(*callbacks, log_every_n_steps=10, limit_val_batches=0, logger=False)
    return truth, lambda: trainer.fit(module, loader)


def row(name):
    true_flops = reference_flops(train(CASES[name])[1])
    truth, fit = train(CASES[name], callback := ThroughputMFUCallback(verbose=False))
    with our_warnings() as messages, sdpa_kernel(SDPBackend.MATH):
        fit()
    totals = {"flops": None, **callback.summary.totals}
    cells = [_verdict(totals.get(unit, 0), truth[unit]) for unit in UNITS[:4]]
    cells.append("absent" if totals["flops"] is None else f"{totals['flops'] / true_flops:.4f}")
    notes = [message for message in messages if "no rated peak" not in message]
    notes += [f"{totals['frames']} frames"] if "frames" in totals else []
    return [name, *cells, str(callback.summary.observed_steps), " ".join(notes)]


def _verdict(found, true):
    if found is None:
        return "absent"
    if found != true:
        return f"WRONG: {found:,} for {true:,}"
    return f"{found:,}" if true else "-"


if __name__ == "__main__":
    counts = ["Samples", "Tokens", "Padding", "Loss tokens"]
    print_table(["Case", *counts, "FLOPs over torch's", "Observed steps", "Messages"], CASES, row)
