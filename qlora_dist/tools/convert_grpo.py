"""Translates what is particular to the GRPO configs of Axolotl and TRL, for `convert`."""

import importlib.util
from pathlib import Path

from qlora_dist.config.flags import split_comma_list
from qlora_dist.config.functions import FunctionSpec
from qlora_dist.config.grpo import GRPO_FLAGS, TRL_REWARDS, GRPOSettings
from qlora_dist.config.objective import LOSS_TYPES
from qlora_dist.tools.convert_axolotl_datasets import convert_axolotl_datasets
from qlora_dist.tools.convert_job import ConfigConversion, convert_prompt_format, convert_sampling_keys

_TRL_SIGNATURE_KEYS = {*GRPO_FLAGS, "reward_model_name_or_path", "use_vllm"} - {
    "temperature",
    "top_p",
    "tools",
}
_READ_ONLY_IN_TRL_BLOCK = {*GRPO_FLAGS, "beta", "loss_type"}
_UNCHANGING_DATASET_TYPES = (None, "passthrough", "passthrough.default")
_NOT_READ = "their GRPO doesn't read it"


def has_grpo_keys(job: ConfigConversion) -> bool:
    """Whether a config of TRL has keys that its sft, dpo and kto don't take."""
    return not _TRL_SIGNATURE_KEYS.isdisjoint(job.given) or job.given.get("loss_type") in LOSS_TYPES["grpo"]


def convert_trl_grpo(job: ConfigConversion) -> None:
    """Translate the keys of `trl grpo`."""
    job.set_flag("objective", "grpo", "reward_funcs")
    job.drop_keys("max_length", why=_NOT_READ)
    if "max_prompt_length" in job.remaining:
        job.caution(
            "max_prompt_length is of an older TRL, whose defaults of beta, loss_type and max_completion_length"
            " may differ. Those of TRL 1.20 are taken."
        )
    # These are of open-r1's script, which makes a conversation of each row's text.
    is_chat = not job.given.keys().isdisjoint(("dataset_prompt_column", "system_prompt"))
    convert_prompt_format(job, job.pop_key("dataset_prompt_column", "prompt"), is_chat=is_chat)
    _convert_shared_keys(job, "per_device_train_batch_size")


def convert_axolotl_grpo(job: ConfigConversion) -> None:
    """Translate `rl: grpo` with its `trl` and `vllm` blocks and its data sets."""
    job.set_flag("objective", "grpo", "rl")
    is_gdpo = job.pop_key("rl") == "gdpo"
    _lift_trl_block(job)
    if is_gdpo:
        job.remaining.setdefault("multi_objective_aggregation", "normalize_then_sum")
    unread = ("sequence_len", "excess_length_strategy", "max_prompt_length", "train_on_inputs")
    job.drop_keys(*unread, why=_NOT_READ)
    if "max_completion_length" not in job.remaining:
        job.refuse("a trl block without max_completion_length", "There it means no limit. Give one.")
    if "chat_template_kwargs" in job.remaining:
        job.caution("chat_template_kwargs is obeyed here. Axolotl's GRPO may not have passed it on.")
    if _has_kl_term(job) and "use_bias_correction_kl" not in job.remaining:
        job.caution(
            "The KL term has use_bias_correction_kl, as in TRL 1.20. In Axolotl's older TRL it is off by default."
        )
    for entry in (*job.remaining.get("datasets", ()), *job.remaining.get("test_datasets", ())):
        if (kind := entry.pop("type", None)) not in _UNCHANGING_DATASET_TYPES:
            job.refuse(
                f"type {kind} of {entry.get('path')}",
                "No transform is run here. Save the rows that it makes, with a column `prompt`, and name that"
                " file with no type. The rewards get every column.",
            )
    convert_axolotl_datasets(job)
    convert_prompt_format(job, "prompt")
    _convert_shared_keys(job, "micro_batch_size")


def _lift_trl_block(job: ConfigConversion) -> None:
    """Put the block's keys beside the others, where TRL's own files have them."""
    for key in sorted(_READ_ONLY_IN_TRL_BLOCK & job.remaining.keys()):
        job.pop_key(key)
        job.refuse(f"{key} outside the trl block", "Axolotl doesn't read it there. Move it, or remove it.")
    job.lift_block(job.pop_key("trl", {}))
    if "beta" in job.remaining:
        job.drop_keys("rl_beta", why="another key overrides it")


def _has_kl_term(job: ConfigConversion) -> bool:
    return bool(float(job.remaining.get("beta", job.remaining.get("rl_beta", 0))))


def _convert_shared_keys(job: ConfigConversion, micro_batch_key: str) -> None:
    _convert_rewards(job)
    _convert_generation_batch(job, int(job.remaining[micro_batch_key]))
    # They go on however long all of a prompt's rewards are equal.
    job.remaining.setdefault("no_signal_patience", 0)
    if not _has_kl_term(job):
        job.drop_keys("use_bias_correction_kl", why="there is no KL term without beta")
    if "tools" not in job.remaining:
        job.drop_keys("max_tool_calling_iterations", why="there are no tools")
    convert_sampling_keys(job)
    keeps_best = job.remaining.get("load_best_model_at_end") or job.remaining.get("early_stopping_patience")
    if keeps_best and "metric_for_best_model" not in job.remaining:
        job.caution("The best model is chosen by its held-out reward here, and by its loss there.")


def _convert_rewards(job: ConfigConversion) -> None:
    names = split_comma_list(job.pop_key("reward_funcs"))
    models = split_comma_list(job.pop_key("reward_model_name_or_path"))
    if not (names or models):
        job.refuse("a config without reward_funcs", "Name the rewards that its script gave the trainer.")
    names = [*models, *names]  # TRL's order, which the weights follow.
    specs = [spec for name in names if (spec := _convert_reward(job, name))]
    if specs:
        job.set_flag("reward_funcs", specs, "reward_funcs", "reward_model_name_or_path")
    if len(specs) < len(names):
        job.drop_keys("reward_weights", why="some of their rewards are unsupported")


def _convert_reward(job: ConfigConversion, name: str) -> str | None:
    """Translate one reward's name. They import from the working folder, where we need a file's name."""
    if name in TRL_REWARDS or FunctionSpec.parse_model(name):
        return name
    spec = FunctionSpec.parse(name)
    if not (spec and spec.origin):
        job.refuse(f"the reward {name}", _advise_on_reward(name))
        return None
    if spec.file:
        return name
    if Path(f"{spec.origin}.py").is_file() and "." not in spec.origin:
        return f"{spec.origin}.py:{spec.name}"
    package = spec.origin.partition(".")[0]
    if Path(package).is_dir() or not importlib.util.find_spec(package):
        job.caution(f"The rewards' module {package} must be installed, or its folder be in PYTHONPATH.")
    return f"{spec.origin}:{spec.name}"


def _advise_on_reward(name: str) -> str | None:
    if name == "get_soft_overlong_punishment":
        return f"In a file, write `overlong = trl.rewards.{name}(1280, 256)`, and give FILE.py:overlong."
    return (
        "Only their script knows that name. Give it as MODULE.FUNCTION, like open_r1.rewards.accuracy_reward."
    )


def _convert_generation_batch(job: ConfigConversion, micro_batch: int) -> None:
    """Check that what is sampled at once is one update, as it always is here."""
    # Axolotl's batch_size is the product of the two.
    steps = int(
        job.remaining.get("gradient_accumulation_steps")
        or job.remaining.get("batch_size", 0) // micro_batch
        or 1
    )
    if int(job.remaining.get("steps_per_generation", steps)) == steps:
        job.drop_keys("steps_per_generation", why="it is so already")
    if "generation_batch_size" not in job.remaining:
        return
    size = int(job.remaining["generation_batch_size"])
    ranks, beyond_ranks = divmod(size, micro_batch * steps)
    prompts, beyond_prompts = divmod(
        size, int(job.remaining.get("num_generations", GRPOSettings.num_generations))
    )
    if beyond_ranks or beyond_prompts:
        return  # Its rule refuses it.
    job.pop_key("generation_batch_size")
    job.set_flag("global_batch_size", prompts, "generation_batch_size")
    if "batch_size" not in job.remaining:
        # With all three sizes, a run on another number of ranks is refused.
        job.remaining["gradient_accumulation_steps"] = steps
    job.caution(
        f"generation_batch_size is one update on {ranks} rank(s), so run it on as many. On fewer, {job.trainer}"
        " splits it into several updates, which isn't done here."
    )
