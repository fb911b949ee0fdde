"""The same advice in the terms of each framework. One that a row does not list uses the words for "torch"."""

_WORDS = {
    "loop": {
        "lightning": "Lightning itself",
        "transformers": "the Trainer itself",
        "torch": "the loop's own code",
    },
    "workers": {"transformers": "dataloader_num_workers", "torch": "the DataLoader's num_workers"},
    "persistent_workers": {
        "transformers": "dataloader_persistent_workers=True",
        "torch": "persistent_workers=True",
    },
    "pin_memory": {"transformers": "dataloader_pin_memory=True", "torch": "pin_memory=True"},
    "keep_loader": {
        "lightning": "Keep one loader for the whole run (reload_dataloaders_every_n_epochs=0)",
        "torch": "Keep one loader for the whole run",
    },
    "by_length": {
        "transformers": 'Set train_sampling_strategy="group_by_length" (group_by_length=True in older releases)',
        "torch": "Give the DataLoader sampler=LengthAwareSampler(lengths, batch_size)",
    },
    "balance": {
        "transformers": "Give ranks batches of similar cost, by grouping samples by length.",
        "torch": "Give ranks batches of similar cost, as LengthAwareSampler does.",
    },
    "batch_size": {"transformers": "per_device_train_batch_size", "torch": "the batch size"},
    "accumulate": {
        "lightning": "raise accumulate_grad_batches",
        "transformers": "raise gradient_accumulation_steps",
        "fabric": "accumulate gradients under fabric.no_backward_sync()",
        "torch": "accumulate gradients under model.no_sync()",
    },
    "fused": {"transformers": 'set optim="adamw_torch_fused"', "torch": "pass fused=True to the optimizer"},
    "compile": {"transformers": "Set torch_compile=True", "torch": "Wrap the model in torch.compile"},
    "cuda_graphs": {
        "transformers": 'torch_compile_mode="reduce-overhead"',
        "torch": 'torch.compile\'s mode="reduce-overhead"',
    },
    "16_bits": {
        "lightning": 'Use Trainer(precision="bf16-mixed"), or "16-mixed" before Ampere.',
        "fabric": 'Use Fabric(precision="bf16-mixed"), or "16-mixed" before Ampere.',
        "transformers": "Set bf16=True, or fp16=True before Ampere.",
        "torch": 'Run forward under torch.autocast("cuda", torch.bfloat16), or float16 and a GradScaler before Ampere.',
    },
    "validate_less": {
        "lightning": "Raise val_check_interval or check_val_every_n_epoch, or set limit_val_batches.",
        "transformers": "Raise eval_steps, or evaluate on fewer samples.",
        "torch": "Validate less often, or on fewer batches.",
    },
    "save_less": {
        "lightning": "Save less often (every_n_train_steps or train_time_interval), or use AsyncCheckpointIO.",
        "transformers": "Raise save_steps, or set save_only_model=True.",
        "torch": "Save less often, or use torch.distributed.checkpoint.async_save.",
    },
    "log_less": {
        "lightning": "Raise log_every_n_steps",
        "transformers": "Raise logging_steps",
        "torch": "Log less often",
    },
    "progress_bar": {
        "lightning": "Raise the progress bar's refresh_rate, or set enable_progress_bar=False.",
        "transformers": "Set disable_tqdm=True.",
        "torch": "Refresh the progress bar less often.",
    },
    "anomaly": {
        "lightning": "Remove detect_anomaly=True from the Trainer, and any torch.autograd.set_detect_anomaly(True).",
        "torch": "Remove torch.autograd.set_detect_anomaly(True), or the detect_anomaly() context.",
    },
}


def words(topic: str, framework: str) -> str:
    return _WORDS[topic].get(framework, _WORDS[topic]["torch"])
