"""A fault for each stage of the package, from set-up to the summary."""

from unittest import mock

from lightning_throughput import ThroughputMFUCallback

STAGES = {
    "device": "machine.device",
    "telemetry": "machine.telemetry",
    "clock": "machine.clock",
    "memory": "machine.peak_memory_bytes",
    "hints": "engine.learners.model_hints",
    "layers": "flops.predict.predictor.find_layers",
    "compile callback": "_torch.compiler.on_compile",
    "loggers": "integrations.lightning.outputs.Outputs.join_lightnings_rows",
    "combined loaders": "integrations.lightning.run.Run._follow_combined_loaders",
    "backward passes": "_torch.backward.follow_passes_with_inputs",
    "fields": "engine.tracker.take_apart",
    "layout": "counting.sample_choice.sample_rules",
    "schedule": "flops.predict.schedule.Schedule.is_due",
    "probe": "probes.probes.shapes_among",
    "witness": "counting.witness.Witness.left",
    "gradient": "counting.head.HeadCall._positions_with_gradient",
    "observer": "flops.trace.lineage.Lineage.follow",
    "loss": "engine.tracker.find_sums",
    "token plan": "counting.token_plan.TokenPlan.learn",
    "rows": "flops.predict.costs.RowCosts",
    "fit": "flops.predict.fit.Observations.fit",
    "grid": "counting.reading.read_grid",
    "price": "flops.predict.total.FlopTotal.add",
    "record": "engine.step_reader._by_activity",
    "reduce": "engine.exchange.reduce_records",
    "history": "engine.history.History.totals_with",
    "metrics": "engine.metrics.batch_sizes",
    "output": "integrations.lightning.outputs._as_tensors",
    "summary": "engine.monitor.summarize",
}
BETWEEN_RANKS = {"pack": "engine.packing.Packing.pack", "unpack": "engine.packing.Packing.unpack"}


def broken(stage):
    """It raises if the name has gone, so a rename cannot make these tests pass for nothing."""
    target = (STAGES | BETWEEN_RANKS)[stage]
    if target.startswith("machine."):
        return mock.patch.object(ThroughputMFUCallback.machine, target.partition(".")[2], side_effect=ZeroDivisionError)
    return mock.patch(f"lightning_throughput.{target}", side_effect=ZeroDivisionError)
