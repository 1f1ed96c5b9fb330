"""`evaluate --retain_dataset` with no other data: a model's drift from its start, and its loss on the same rows."""

from qlora_dist.config.retain import RETAIN_KL
from qlora_dist.config.settings import Settings
from qlora_dist.distributed.ranks import Ranks
from qlora_dist.engine.load import load_engine
from qlora_dist.engine.plan import plan_inference
from qlora_dist.engine.planner import ModelPlanner
from qlora_dist.engine.resolve import InferenceModel
from qlora_dist.errors import InputError
from qlora_dist.tools.evaluate import Evaluation, perplexity_of
from qlora_dist.tools.initial_model import DriftPlan


def run_drift_evaluation(
    subject: InferenceModel, settings: Settings, ranks: Ranks, predictions: str | None = None
) -> Evaluation:
    """All ranks call this."""
    subject.refuse_reward_model("--retain_dataset")
    if predictions or settings.evaluation.metrics:
        raise InputError(
            f"--{'predictions' if predictions else 'eval_metric'} is of the answers to --dataset, and there is none.",
            "Add --dataset.",
        )
    asked = settings.model
    planner = ModelPlanner.for_inference(subject, ranks, asked.quantization, asked.dtype, asked.fast_path)
    meta_model = planner.build()
    drift = DriftPlan.of(subject, settings, planner, meta_model)
    retention = drift.retention
    plan = plan_inference(settings, planner, meta_model, retention.lengths(None, on_cpu=ranks.device.is_cpu))
    if retention.longest_decoded:
        plan.plan_decoding(retention.stop_token_ids, retention.longest_decoded)
    engine = load_engine(plan)
    with ranks.watchdog.expecting_progress(), drift.loaded(engine) as reference:
        divergence = reference.drift(drift.places)
        log_probs = engine.log_probs(reference.groups(drift.places, lambda: None))
    engine.close()
    tokens = sum(map(len, log_probs))
    loss = -sum(it.double().sum().item() for it in log_probs) / tokens
    return Evaluation(
        eval_loss=loss,
        perplexity=perplexity_of(loss),
        objective="sft",
        eval_metrics={RETAIN_KL: divergence},
        scored_rows=0,
        examples=len(drift.places),
        supervised_tokens=tokens,
        held_out=drift.is_held_out,
        quantization=planner.source.settings.quantization,
        dtype=planner.source.settings.dtype,
        strategy=plan.step.layout.name,
        world_size=ranks.world_size,
    )
