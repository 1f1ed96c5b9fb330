"""Translates the keys that are particular to Axolotl, for `convert`."""

from qlora_dist.config.foreign_keys import TRL
from qlora_dist.tools.convert_axolotl_datasets import convert_axolotl_datasets
from qlora_dist.tools.convert_grpo import convert_axolotl_grpo
from qlora_dist.tools.convert_job import (
    TRAINER_DEFAULTS,
    ConfigConversion,
    convert_chat_template,
    convert_eval_fraction,
    convert_objective,
    convert_rank_groups,
)

_NEEDLESS_PLUGINS = ("CutCrossEntropy", "Liger", "Kernels", "SwanLab", "ExpertParallel")
_LANGUAGE_MODEL_PARTS = {"model.language_model", "lm_head"}


def convert_axolotl(job: ConfigConversion) -> None:
    """Translate what only Axolotl's keys say."""
    _convert_objective_and_data(job)
    convert_eval_fraction(job, "val_set_size")
    if job.pop_key("train_on_inputs"):
        job.set_flag("completion_only", False, "train_on_inputs")
    _convert_axolotl_template(job)
    _convert_trained_weights(job)
    job.lift_block(job.pop_key("bnb_config_kwargs", {}))
    if job.remaining.get("model_quantization_config") == "Mxfp4Config":
        job.drop_keys(
            "model_quantization_config",
            "model_quantization_config_kwargs",
            why="a base that ships in MXFP4 is read as it is",
        )
    _convert_batch(job)
    _convert_schedule(job)
    _convert_plugins_and_trackers(job)
    if "hub_model_id" in job.remaining:
        job.set_flag("push_to_hub", True, "hub_model_id")


def _convert_objective_and_data(job: ConfigConversion) -> None:
    if job.remaining.get("rl") in ("grpo", "gdpo"):
        convert_axolotl_grpo(job)
    else:
        convert_objective(job, "rl", job.pop_key("rl") or "sft")
        if job.pop_key("reward_model"):
            convert_objective(job, "reward_model", "reward")
            # Its Bradley-Terry type cuts a pair before any is dropped.
            job.remaining["excess_length_strategy"] = job.given.get("excess_length_strategy", "truncate")
        if job.pop_key("kd_trainer"):
            _convert_distillation(job)
        convert_axolotl_datasets(job)
    if "objective" in job.flags:
        job.drop_keys("sample_packing", why="pairs, rows or prompts are counted, and packed anyway")


def _convert_distillation(job: ConfigConversion) -> None:
    """Translate the KD plugin as far as it goes: it has a teacher's likeliest tokens, and not the teacher."""
    job.set_flag("objective", "distill", "kd_trainer")
    job.set_flag("lmbda", 0, "kd_trainer")
    job.set_flag("beta", job.pop_key("kd_beta", 0), "kd_beta")
    job.set_flag("temperature", job.pop_key("kd_temperature", 1), "kd_temperature")
    job.refuse(
        "kd_trainer",
        "It learns top-k log-probabilities from the data or a server, and names no teacher. Give the model that"
        " they came from as --teacher_model, whose whole distribution is then learned.",
    )


def _convert_axolotl_template(job: ConfigConversion) -> None:
    name = job.remaining.get("chat_template", "")
    if "chat_template_jinja" in job.remaining or name.startswith("tokenizer_default"):
        job.drop_keys("chat_template", why="it is so already")
    convert_chat_template(job, "chat_template", str(job.remaining.get("base_model", "")))
    roles = {role: it for role, it in job.pop_key("special_tokens", {}).items() if role != "pad_token"}
    if roles:
        job.caution(f"The tokenizer's own special tokens are used. They should be {roles}.")
    else:
        job.drop_keys("special_tokens", why="nothing is padded")


def _convert_trained_weights(job: ConfigConversion) -> None:
    """Translate which weights are trained. Here the vision and audio towers are frozen unless asked for."""
    has_adapter = "adapter" in job.remaining
    trains_towers = job.remaining.get("lora_target_linear") or not has_adapter
    if has_adapter and "lora_model_dir" in job.remaining:
        job.drop_keys("lora_target_linear", why="the adapter that the run starts from has its own")
    elif has_adapter:
        _convert_lora_targets(job)
    parts = {it.strip("^.*") for it in job.remaining.get("unfrozen_parameters", ())}
    if parts - {"embed_tokens"} == _LANGUAGE_MODEL_PARTS:
        job.drop_keys("unfrozen_parameters", why="only the language model is trained anyway")
        if has_adapter:
            job.caution(
                "unfrozen_parameters is taken to freeze only the vision tower. Axolotl matches it against the names"
                " that peft gives, so there it may also freeze the adapter or train the LM head."
            )
    elif trains_towers and "processor_type" in job.remaining and not job.remaining.get("freeze_mm_modules"):
        job.caution(
            "There the vision and audio towers are trained too. Here they are frozen; with an adapter,"
            " train_vision: true adapts the vision tower."
        )
    if not has_adapter and job.remaining.get("model_config") == {"output_router_logits": True}:
        job.drop_keys("model_config", why="trained routers get the model's load-balancing loss")


def _convert_lora_targets(job: ConfigConversion) -> None:
    keys = ("lora_target_linear", "lora_target_modules", "lora_target_parameters")
    is_all, modules, tensors = map(job.pop_key, keys)
    names = [modules] if isinstance(modules, str) else modules or []
    if is_all:  # It adds the two. A projection is in all-linear already, if the model has it.
        names = ["all-linear", *(it for it in names if not it.endswith("_proj"))]
    if targets := names + (tensors or []):
        job.set_flag("lora_targets", targets, *keys)
    else:
        job.set_flag("lora_targets", TRAINER_DEFAULTS[TRL]["lora_target_modules"], *keys)


def _convert_batch(job: ConfigConversion) -> None:
    if (size := job.pop_key("batch_size")) and "gradient_accumulation_steps" not in job.remaining:
        job.lift_block({"gradient_accumulation_steps": size // job.remaining["micro_batch_size"]})
    block_size = job.pop_key("context_parallel", {}).get("size")  # Its other keys choose the algorithm.
    if size := block_size or job.pop_key("sequence_parallel_degree"):
        job.lift_block({"context_parallel_size": size})
    groups, counts = ("context_parallel_size", "tensor_parallel_size"), ("dp_shard_size", "dp_replicate_size")
    convert_rank_groups(job, "micro_batch_size", groups, counts)


def _convert_schedule(job: ConfigConversion) -> None:
    if job.remaining["lr_scheduler"] != "cosine":
        job.drop_keys("cosine_min_lr_ratio", why="the schedule is no cosine")
    elif share := job.pop_key("cosine_min_lr_ratio"):
        job.pop_key("lr_scheduler")
        job.set_flag("lr_scheduler_type", "cosine_with_min_lr", "cosine_min_lr_ratio")
        job.set_flag("lr_scheduler_kwargs", {"min_lr_rate": share}, "cosine_min_lr_ratio")
    for key, flag in (("evals_per_epoch", "eval_steps"), ("saves_per_epoch", "save_steps")):
        times = job.remaining.get(key, 0) * float(job.remaining["num_epochs"])
        if job.remaining.get(key, 0) <= 1 or times <= 1 or flag in job.remaining:
            job.drop_keys(key, why="once an epoch is the default")
        elif flag == "eval_steps" and not (job.flags.get("eval_fraction") or "eval_dataset" in job.flags):
            job.drop_keys(key, why="nothing is held out")
        else:
            job.pop_key(key)
            job.set_flag(flag, 1 / times, key)
    if job.remaining.get("early_stopping_patience"):
        job.set_flag("load_best_model_at_end", True, "early_stopping_patience")


def _convert_plugins_and_trackers(job: ConfigConversion) -> None:
    built_in = (*_NEEDLESS_PLUGINS, *["KD"] * ("kd_trainer" in job.given))
    for plugin in job.remaining.get("plugins", []):
        if plugin.rpartition(".")[2].removesuffix("Plugin") not in built_in:
            job.refuse(f"the plugin {plugin}")
    job.drop_keys("plugins", why="their work is built in, or only saves time or logs")
    switches = {
        "wandb": job.pop_key("use_wandb", "wandb_project" in job.remaining),
        "tensorboard": job.pop_key("use_tensorboard"),
    }
    if trackers := [name for name, is_on in switches.items() if is_on]:
        job.set_flag("report_to", trackers, "use_wandb", "wandb_project", "use_tensorboard")
