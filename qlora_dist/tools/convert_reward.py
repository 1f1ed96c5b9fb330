"""Translates what is particular to the reward configs of TRL, Axolotl and LLaMA-Factory."""

from qlora_dist.config.foreign_keys import AXOLOTL, LLAMA_FACTORY, ConfigConversion


def has_reward_keys(job: ConfigConversion, row: dict[str, object]) -> bool:
    """Whether a config of TRL, or its data's first row, has what only `trl reward` reads."""
    is_classifier = job.given.get("lora_task_type") == "SEQ_CLS"
    return is_classifier or "center_rewards_coefficient" in job.given or {"margin", "rejected"} <= row.keys()


def convert_reward_keys(job: ConfigConversion) -> None:
    """Takes the keys that ask for a classifier with one label, which `reward` always trains."""
    for key, value in (("num_labels", 1), ("lora_task_type", "SEQ_CLS"), ("peft_task_type", "SEQ_CLS")):
        if job.remaining.get(key) == value:
            job.drop_keys(key, why="it is so already")
    if job.remaining.get("lora_modules_to_save") in ("score", ["score"]):
        job.drop_keys("lora_modules_to_save", why="the score head is always trained whole")
    if job.trainer == AXOLOTL and "excess_length_strategy" not in job.given:
        job.remaining["excess_length_strategy"] = (
            "truncate"  # Its Bradley-Terry type cuts before any is dropped.
        )
    if job.trainer == LLAMA_FACTORY:
        job.cautions.append(
            f"The result is a sequence classifier, for grpo and transformers. {LLAMA_FACTORY}'s PPO loads only its"
            " own value head."
        )
