"""The common keys of Axolotl, TRL and LLaMA-Factory that are no flags here, by what becomes of them."""

from collections.abc import Collection

AXOLOTL, LLAMA_FACTORY, TRL = "Axolotl", "LLaMA-Factory", "TRL"
# Keys that only one of them has.
_TELLTALES = {
    LLAMA_FACTORY: {"stage", "finetuning_type", "cutoff_len", "lora_rank", "lora_target", "template"},
    TRL: {"dataset_name", "use_peft", "dataset_train_split"},
}


def trainer_of(keys: Collection[str]) -> str | None:
    """Whose config has these keys."""
    if "base_model" in keys:
        return AXOLOTL if "datasets" in keys or "pretraining_dataset" in keys else None
    found = next((name for name, own in _TELLTALES.items() if not own.isdisjoint(keys)), None)
    return found or (TRL if "datasets" in keys and "model_name_or_path" in keys else None)


# Other names for one of our flags, which takes the same value; and what people guess.
RENAMED = {
    name: flag
    for flag, names in {
        "base_model": "model model_name model_id",
        "dataset": "data datasets dataset_name train_file data_path",
        "eval_dataset": "test_datasets validation_file",
        "output_dir": "output",
        "revision": "revision_of_model",
        "learning_rate": "lr",
        "lr_scheduler_type": "lr_scheduler",
        "optim": "optimizer",
        "num_epochs": "epochs",
        "global_batch_size": "batch_size",
        "per_device_batch_size": "micro_batch_size",
        "max_length": "sequence_len max_seq_length cutoff_len block_size",
        "sequence_parallel": "context_parallel_size sequence_parallel_degree",
        "overlong": "excess_length_strategy",
        "packing": "sample_packing neat_packing",
        "eval_fraction": "val_set_size val_size",
        "lora_r": "lora_rank r",
        "lora_targets": "lora_target target_modules lora_target_parameters",
        "lora_modules_to_save": "additional_target",
        "use_dora": "peft_use_dora",
        "use_rslora": "peft_use_rslora",
        "init_adapter": "lora_model_dir adapter_name_or_path",
        "train_tokens": "tokens add_tokens add_special_tokens new_special_tokens",
        "dtype": "torch_dtype bnb_4bit_compute_dtype",
        "system_prompt": "default_system default_system_message",
        "chat_template": "chat_template_path chat_template_jinja",
        "cache_dir": "dataset_prepared_path",
        "run_name": "wandb_name",
        "beta": "rl_beta dpo_beta pref_beta orpo_alpha",
        "loss_type": "pref_loss dpo_loss_type",
        "label_smoothing": "dpo_label_smoothing",
        "desirable_weight": "kto_desirable_weight kto_chosen_weight",
        "undesirable_weight": "kto_undesirable_weight kto_rejected_weight",
        "hub_private_repo": "hub_private",
    }.items()
    for name in names.split()
}

# Together these say whether there is an adapter, and how the base is stored.
METHOD_KEYS = (
    *("load_in_4bit", "load_in_8bit", "quantization_bit", "bnb_4bit_quant_type", "quantization_type"),
    *("adapter", "use_peft", "finetuning_type"),
)

# Patterns of keys that steer only speed, memory, logs or the other trainer's plumbing.
NO_EFFECT = """
    flash_attention flash_attn flash_attn_* xformers_attention sdp_attention flex_attention eager_attention
    attn_implementation padding_free pad_to_sequence_len pad_to_multiple_of use_liger_kernel enable_liger_kernel
    liger_* cut_cross_entropy use_unsloth use_unsloth_gc lora_*_kernel tf32 pure_bf16 low_cpu_mem_usage
    bnb_4bit_quant_storage *_checkpointing_kwargs activation_offloading use_cache device_map
    dataloader_* dataset_num_proc dataset_processes preprocessing_* overwrite_cache remove_unused_columns
    ddp_* logging_dir logging_strategy logging_first_step log_level disable_tqdm plot_loss debug strict
    per_device_eval_batch_size eval_batch_size eval_accumulation_steps eval_sample_packing eval_packing
    eval_table_size eval_max_new_tokens save_safetensors save_first_step hub_strategy auto_resume_from_checkpoints
    loss_watchdog_* model_type tokenizer_type is_*_derived_model lora_fan_in_fan_out do_eval
    precompute_ref_* pad_token
""".split()  # noqa: SIM905

# For each key, the values with which the other trainer does what happens here.
ALREADY_SO: dict[str, tuple[object, ...]] = {
    "train_on_inputs": (False,),
    "train_on_prompt": (False,),
    "mask_history": (False,),
    "roles_to_train": (["assistant"],),
    "train_on_eos": ("turn",),
    "stage": ("sft",),
    "rl": (False, "none"),
    "do_train": (True,),
    "disable_dropout": (True,),
    "sync_ref_model": (False,),
    "use_weighting": (False,),
    "f_divergence_type": ("reverse_kl",),
    "reference_free": (False,),
    "label_smoothing_factor": (0,),
    "average_tokens_across_devices": (True,),
    "group_by_length": (False,),
    "shuffle_merged_datasets": (True,),
    "disable_shuffling": (False,),
    "streaming": (False,),
    "truncation_mode": ("keep_start",),
    "packing_strategy": ("bfd",),
    "lora_task_type": ("CAUSAL_LM",),
    "lora_target_linear": (False,),
    "lora_bias": ("none",),
    "quantization_method": ("bnb", "bitsandbytes"),
    "use_bnb_nested_quant": (True,),
    "bnb_4bit_use_double_quant": (True,),
    "double_quantization": (True,),
    "gptq": (False,),
    "overwrite_output_dir": (False,),
    "use_cpu": (False,),
    "no_cuda": (False,),
    "fsdp": (False, "", []),
}

_LEARN_PROMPTS = "Use --completion_only false, which learns the prompts too."
_BY_COMMAND = (
    "The command says what is trained: sft, kto, or dpo, whose --loss_type also has ipo, orpo and simpo. Run that one"
    " and remove this key. sft alone is not what the config asks for, and reward models, PPO and GRPO aren't here."
)
_ON_CPU = "Remove it, and set CUDA_VISIBLE_DEVICES= (empty) to train on the CPU."
_IN_SOURCE = "Move it into the source: --dataset '{path: NAME, %s}'. Without it other rows are trained on."
_SAME_TOKENIZER = (
    "Put that tokenizer's files in the model's folder. Without them other tokens are trained on."
)
_BY_WANDB = "Set WANDB_%s in the environment instead, and add --report_to wandb."
# The way on for a key, with any value that ALREADY_SO doesn't list.
ADVICE = {
    "train_on_inputs": _LEARN_PROMPTS,
    "train_on_prompt": _LEARN_PROMPTS,
    "mask_history": "Give the earlier answers `weight: 0` in the data. Without that every answer is learned.",
    "rl": _BY_COMMAND,
    "stage": _BY_COMMAND,
    "reward_model": _BY_COMMAND,
    "reference_free": "Use --loss_type simpo or orpo, which need no reference.",
    "eos_token": "Remove it if that token ends the chat template's turns: answers end there and stop there anyway.",
    "rpo_alpha": "Use --loss_type sigmoid,sft --loss_weights [1,ALPHA].",
    "pref_ftx": "Use --loss_type sigmoid,sft --loss_weights [1,FTX].",
    "ref_model": "Remove it if it is the model that the run starts from: that is always the reference.",
    "lora_target_linear": "Use --lora_targets all-linear, the default, in place of any list of modules.",
    "template": "Remove it if the model's own chat template is that one. If not, give it as --chat_template:"
    " another template changes what is trained.",
    "max_samples": _IN_SOURCE % "limit: N",
    "dataset_config": _IN_SOURCE % "name: CONFIG",
    "dataset_train_split": _IN_SOURCE % "split: SPLIT",
    "dataset_test_split": "Use --eval_dataset '{path: NAME, split: SPLIT}'.",
    "special_tokens": "No pad token is needed. Name new tokens in --train_tokens. The other roles stay as the"
    " model's tokenizer has them, so setting one here changes what is trained.",
    "tokenizer_config": _SAME_TOKENIZER,
    "tokenizer_name": _SAME_TOKENIZER,
    "data_seed": "Use --seed, which also fixes the adapter's start and dropout.",
    "cosine_min_lr_ratio": "Use --lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs '{min_lr_rate: RATIO}'.",
    "evals_per_epoch": "Use --eval_steps, in updates or as a share of the run. The default is once an epoch.",
    "saves_per_epoch": "Use --save_steps, in updates or as a share of the run. The default is once an epoch.",
    "fsdp": "Use --strategy fsdp.",
    "fsdp_config": "Use --strategy fsdp, and --offload true if it offloads.",
    "fsdp_version": "Use --strategy fsdp, which is FSDP2, or fsdp1.",
    "overwrite_output_dir": "Use --resume never, which moves the earlier run aside.",
    "use_cpu": _ON_CPU,
    "no_cuda": _ON_CPU,
    "local_rank": "Remove it: LOCAL_RANK is read instead. DeepSpeed's launcher adds it unless given --no_local_rank.",
    "use_wandb": "Use --report_to wandb, if you want it.",
    "use_tensorboard": "Use --report_to tensorboard, if you want it.",
    **{
        f"wandb_{name}": _BY_WANDB % name.upper()
        for name in ("project", "entity", "mode", "watch", "log_model")
    },
    **dict.fromkeys(
        ("hub_token", "hf_hub_token", "hf_use_auth_token", "token"),
        "Set HF_TOKEN, or run `hf auth login`, so that no token is stored with the run.",
    ),
}
