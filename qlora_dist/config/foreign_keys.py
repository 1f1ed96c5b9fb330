"""The config keys of Axolotl, TRL and LLaMA-Factory, and what each of them becomes here.

One table serves the advice on an unknown flag, the reading of TRL's config objects, and `convert`.
"""

import contextlib
import difflib
import fnmatch
from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass

import yaml


@dataclass(frozen=True)
class KeyRule:
    """How one key of another trainer is translated."""

    flag: str | None = None
    """Our flag that takes the same value."""
    caveat: str = "It takes the same value."
    """What to know when the key is replaced by that flag."""
    no_op_values: tuple[object, ...] = ()
    """With these, the other trainer does what happens here anyway."""
    needless: str | None = None
    """Why the key doesn't change what is trained, so that `convert` leaves it out."""
    advice: str | None = None
    """What to do instead. Unless the key is needless, `convert` refuses it with this."""
    caution: str | None = None
    """How a sound run without the key differs, so that `convert` leaves it out and says this."""

    def is_ignorable(self, value: object) -> bool:
        """Whether the key can be removed with nothing in its place."""
        return value in self.no_op_values or bool(self.needless and not (self.advice or self.flag))


AXOLOTL, LLAMA_FACTORY, LLAMA_FACTORY_V1, TRL = "Axolotl", "LLaMA-Factory", "LLaMA-Factory v1", "TRL"
# Keys that only one of them has.
_TRAINER_SIGNATURE_KEYS = {
    LLAMA_FACTORY: {"stage", "finetuning_type", "cutoff_len", "lora_rank", "lora_target", "template"},
    TRL: {"dataset_name", "use_peft", "dataset_train_split"},
}

# Together these say whether there is an adapter, and how the base is stored.
ADAPTER_KIND_KEYS = ("adapter", "use_peft", "finetuning_type")
QUANTIZATION_KEYS = (
    "load_in_4bit",
    "load_in_8bit",
    "quantization_bit",
    "bnb_4bit_quant_type",
    "quantization_type",
)
_METHOD_KEYS = (*QUANTIZATION_KEYS, *ADAPTER_KIND_KEYS)

_HARMLESS = "Remove it: that doesn't change what is trained."
_NO_EQUIVALENT = "Nothing here does that, so a run without it may give another result than was meant."
LAYOUT_IS_CHOSEN_HERE = "speed, memory and layout are chosen here"
_PLUMBING = "it steers the other trainer's plumbing"
_FROM_ENVIRONMENT = "trackers take their settings from the environment"
_BY_COMMAND = (
    "The command says what is trained: sft, kto, grpo, reward, distill, or dpo, whose --loss_type also has ipo, orpo"
    " and simpo."
    " Run that one and remove this key. sft alone is not what the config asks for, and PPO isn't here."
)
_ONE_BATCH = (
    "What grpo samples at once is one update, of --global_batch_size prompts, and --num_iterations repeats it."
    " Splitting it into several updates isn't done here."
)
_PLAIN_SAMPLING = (
    "Sampling takes --temperature and --top_p alone, so without it other completions are trained on."
)
_MIN_LEARNING_RATE = (
    "Use --lr_scheduler_type cosine_with_min_lr --lr_scheduler_kwargs '{min_lr_rate: RATIO}'."
)
_IN_SOURCE = "Move it into the source: --dataset '{path: NAME, %s}'. Without it other rows are trained on."

_RULES = {
    # Other names for one of our flags, and what people guess.
    "model model_name model_id": KeyRule("base_model"),
    "data dataset_name train_file data_path": KeyRule("dataset"),
    "datasets": KeyRule(
        "dataset",
        "Each entry keeps `path`, `name` and `split`. `type: alpaca` becomes `prompt_template: alpaca`;"
        " for other types the columns tell the shape, so check with `qlora-dist inspect` what is learned.",
    ),
    "test_datasets validation_file": KeyRule("eval_dataset"),
    "output": KeyRule("output_dir"),
    "revision_of_model": KeyRule("revision"),
    "lr": KeyRule("learning_rate"),
    "lr_scheduler": KeyRule("lr_scheduler_type"),
    "optimizer": KeyRule("optim"),
    "epochs": KeyRule("num_epochs"),
    "batch_size": KeyRule("global_batch_size"),
    "micro_batch_size": KeyRule("per_device_batch_size"),
    "sequence_len": KeyRule(
        "max_length",
        "It takes the same value. Axolotl drops longer examples; here that takes --overlong drop.",
    ),
    "max_seq_length cutoff_len block_size": KeyRule("max_length"),
    "context_parallel_size sequence_parallel_degree": KeyRule("sequence_parallel"),
    "excess_length_strategy": KeyRule("overlong"),
    "sample_packing neat_packing": KeyRule("packing"),
    "val_set_size val_size": KeyRule("eval_fraction"),
    "lora_rank r": KeyRule("lora_r"),
    "lora_target target_modules lora_target_parameters": KeyRule("lora_targets"),
    "additional_target": KeyRule("lora_modules_to_save"),
    "peft_use_dora": KeyRule("use_dora"),
    "peft_use_rslora": KeyRule("use_rslora"),
    "lora_model_dir adapter_name_or_path": KeyRule(
        "init_adapter", "It starts from that adapter; without it, training starts from the base."
    ),
    "tokens add_tokens add_special_tokens new_special_tokens": KeyRule("train_tokens"),
    "torch_dtype bnb_4bit_compute_dtype": KeyRule("dtype"),
    "default_system": KeyRule("system_prompt"),
    "chat_template_path chat_template_jinja custom_chat_template": KeyRule("chat_template"),
    "dataset_prepared_path": KeyRule("cache_dir", needless=_PLUMBING),
    "wandb_name": KeyRule("run_name"),
    "rl_beta dpo_beta pref_beta orpo_alpha": KeyRule("beta"),
    "pref_loss dpo_loss_type": KeyRule("loss_type"),
    "dpo_label_smoothing": KeyRule("label_smoothing"),
    "kto_desirable_weight kto_chosen_weight": KeyRule("desirable_weight"),
    "kto_undesirable_weight kto_rejected_weight": KeyRule("undesirable_weight"),
    "hub_private": KeyRule("hub_private_repo"),
    "adam_eps": KeyRule("adam_epsilon"),
    "dataset_exact_deduplication": KeyRule("deduplicate"),
    "image_max_pixels": KeyRule("max_image_pixels"),
    "dataset_prompt_column": KeyRule("prompt_column"),
    "moe_aux_loss_coef": KeyRule("router_aux_loss_coef"),
    # Keys that don't change what is trained. A key's own rule beats a pattern's.
    """
    gradient_checkpointing disable_gradient_checkpointing use_reentrant_gc torch_compile
    *_kernel *_kernels use_scattermoe use_sonicmoe experts_implementation quantize_moe_experts
    llama4_linearized_experts gemma4_hybrid_attn_impl flex_attn_* ple_cpu_offload experimental_skip_*
    expert_parallel_* dp_shard_size dp_replicate_size ddp use_ray ray_* use_kt kt_*
    dsv4_fp4_grouped_mode sample_packing_* torchdistx_path
    gc_steps batch_flattening use_liger_loss skip_zero_advantage_batches reward_num_workers
    autotune_* moe_bnb_fast moe_dequant_chunk_size tiled_mlp* flash_optimum fsdp_transformer_layer_cls_to_wrap
    kernel_config init_config enable_activation_checkpointing batching_workers dp_size cp_mode mp_*_size
    expert_model_parallel_size use_distributed_optimizer overlap_param_gather overlap_grad_reduce
    bias_activation_fusion apply_rope_fusion moe_grouped_gemm moe_token_dispatcher_type recompute_granularity
    """: KeyRule(needless=LAYOUT_IS_CHOSEN_HERE),
    "torch_compile_*": KeyRule(needless=LAYOUT_IS_CHOSEN_HERE, advice="Remove it, and use --compile true."),
    "fsdp": KeyRule(
        no_op_values=(False, "", []), needless=LAYOUT_IS_CHOSEN_HERE, advice="Use --strategy fsdp."
    ),
    "fsdp_config": KeyRule(
        needless=LAYOUT_IS_CHOSEN_HERE, advice="Use --strategy fsdp, and --offload true if it offloads."
    ),
    "fsdp_version": KeyRule(
        needless=LAYOUT_IS_CHOSEN_HERE, advice="Use --strategy fsdp, which is FSDP2, or fsdp1."
    ),
    """
    processor_type skip_prepare_dataset tokenizer_use_* video_max_pixels video_fps freeze_mm_modules
    resize_token_embeddings_to_32x env eot_tokens loss_watchdog_* do_causal_lm_eval eval_causal_lm_metrics
    video_maxlen export_hf_on_finish save_ckpt_as_hf dist_timeout
    """: KeyRule(needless=_PLUMBING),
    "overwrite_output_dir": KeyRule(
        no_op_values=(False,),
        needless=_PLUMBING,
        advice="Use --resume never, which moves the earlier run aside.",
    ),
    "local_rank": KeyRule(
        needless=_PLUMBING,
        advice="Remove it: LOCAL_RANK is read instead. DeepSpeed's launcher adds it unless given --no_local_rank.",
    ),
    **{
        f"wandb_{name}": KeyRule(
            needless=_FROM_ENVIRONMENT,
            advice=f"Set WANDB_{name.upper()} in the environment instead, and add --report_to wandb.",
        )
        for name in ("project", "entity", "mode", "watch", "log_model")
    },
    "wandb_* swanlab_* use_swanlab trackio_* mlflow_* comet_* use_otel_metrics otel_*": KeyRule(
        needless=_FROM_ENVIRONMENT,
        advice="Name the tracker in --report_to, and set it up in the environment.",
    ),
    "hub_token hf_hub_token hf_use_auth_token token": KeyRule(
        needless="give the token as HF_TOKEN",
        advice="Set HF_TOKEN, or run `hf auth login`, so that no token is stored with the run.",
    ),
    """
    flash_attention flash_attn flash_attn_* xformers_attention sdp_attention flex_attention eager_attention
    attn_implementation padding_free pad_to_sequence_len pad_to_multiple_of
    liger_* cut_cross_entropy use_unsloth use_unsloth_gc tf32 pure_bf16 low_cpu_mem_usage
    bnb_4bit_quant_storage *_checkpointing_kwargs activation_offloading use_cache device_map
    dataloader_* dataset_num_proc dataset_processes preprocessing_* overwrite_cache remove_unused_columns
    ddp_* logging_dir logging_strategy logging_first_step log_level disable_tqdm plot_loss debug strict
    per_device_eval_batch_size eval_batch_size eval_accumulation_steps eval_sample_packing eval_packing
    eval_table_size eval_max_new_tokens save_safetensors save_first_step hub_strategy auto_resume_from_checkpoints
    model_type tokenizer_type is_*_derived_model lora_fan_in_fan_out do_eval precompute_ref_* pad_token
    """: KeyRule(needless="it has no effect here"),
    """
    use_vllm vllm vllm_* ds3_gather_for_generation cache_implementation use_transformers_paged
    *transformers_continuous_batching* use_data_producer async_prefetch prefetch_depth
    streaming_partial_batch streaming_min_groups
    """: KeyRule(needless="the model that is trained samples by itself"),
    "log_completions* log_multimodal log_unique_prompts num_completions_to_print num_generations_eval": KeyRule(
        needless="it changes only what is logged"
    ),
    """
    ref_model_mixup_alpha ref_model_sync_steps sapo_temperature_* vespo_* entropy_coef_* entropy_target
    replay_recompute_logps reroll_max_groups fp8_* streaming_multipack_buffer_size
    galore_* apollo_* badam_* oft_* relora_* eaft_* asft_alpha pissa_iter pissa_convert freeze_trainable_*
    """: KeyRule(needless="it only tunes a method that another key turns on"),
    "eta_min": KeyRule(needless="Axolotl doesn't read it", advice=_MIN_LEARNING_RATE),
    # Keys without which the run is sound, and differs in a detail.
    "fp8": KeyRule(
        no_op_values=(False,), caution="No matmul is in fp8 here. They are in 16 bits, which is more exact."
    ),
    "group_by_length": KeyRule(
        no_op_values=(False,), caution="Nothing is padded here, so an update's rows are drawn at random."
    ),
    "streaming": KeyRule(
        no_op_values=(False,),
        caution="The data is downloaded and tokenised whole. Of a large set, name some data_files.",
    ),
    "tokenized_path": KeyRule(
        caution="The data in `dataset` is tokenised and cached. There, tokens in that folder would replace it."
    ),
    "gpu_memory_limit": KeyRule(
        caution="If one process spread the model over several GPUs there, it counted as one rank. Here each GPU is"
        " a rank, so give the product of the two batch sizes as global_batch_size instead."
    ),
    # Keys that have only one behaviour here.
    """
    do_train disable_dropout average_tokens_across_devices shuffle_merged_datasets shuffle_dataset
    use_bnb_nested_quant bnb_4bit_use_double_quant double_quantization use_bias_correction_kl
    freeze_multi_modal_projector
    """: KeyRule(no_op_values=(True,)),
    "sync_ref_model use_weighting disable_shuffling gptq freeze_language_model use_packed_sequences": KeyRule(
        no_op_values=(False,)
    ),
    "use_adaptive_entropy cast_lm_head_to_fp32": KeyRule(no_op_values=(False,)),
    "entropy_coef replay_buffer_size cosine_constant_lr_ratio": KeyRule(no_op_values=(0,)),
    "top_entropy_quantile reroll_start_fraction": KeyRule(no_op_values=(1,)),
    "roles_to_train": KeyRule(no_op_values=(["assistant"],)),
    "train_on_eos": KeyRule(no_op_values=("turn",)),
    "f_divergence_type": KeyRule(no_op_values=("reverse_kl",)),
    "label_smoothing_factor": KeyRule(no_op_values=(0,)),
    "truncation_mode": KeyRule(no_op_values=("keep_start",)),
    "packing_strategy": KeyRule(no_op_values=("bfd",)),
    "lora_task_type": KeyRule(no_op_values=("CAUSAL_LM",)),
    "model_class": KeyRule(no_op_values=("llm",)),
    "mixed_precision": KeyRule(no_op_values=("bf16_mixed",), advice="Use --dtype."),
    "lora_bias": KeyRule(no_op_values=("none",)),
    "quantization_method nf4_backend": KeyRule(no_op_values=("bnb", "bitsandbytes")),
    # Keys that are done in another way here, or not at all.
    "train_on_inputs train_on_prompt": KeyRule(
        no_op_values=(False,), advice="Use --completion_only false, which learns the prompts too."
    ),
    "mask_history": KeyRule(
        no_op_values=(False,),
        advice="Give the earlier answers `weight: 0` in the data. Without that every answer is learned.",
    ),
    "stage": KeyRule(no_op_values=("sft",), advice=_BY_COMMAND),
    "rl": KeyRule(no_op_values=(False, "none"), advice=_BY_COMMAND),
    "reward_model": KeyRule(advice=_BY_COMMAND),
    "reference_free": KeyRule(
        no_op_values=(False,), advice="Use --loss_type simpo or orpo, which need no reference."
    ),
    "eos_token": KeyRule(
        advice="Remove it if that token ends the chat template's turns: answers end there and stop there anyway."
    ),
    "rpo_alpha": KeyRule(advice="Use --loss_type sigmoid,sft --loss_weights [1,ALPHA]."),
    "pref_ftx": KeyRule(advice="Use --loss_type sigmoid,sft --loss_weights [1,FTX]."),
    "ref_model": KeyRule(
        advice="Remove it if it is the model that the run starts from: that is always the reference."
    ),
    "lora_target_linear": KeyRule(
        no_op_values=(False,),
        advice="Use --lora_targets all-linear, the default, in place of any list of modules.",
    ),
    "template": KeyRule(
        advice="Remove it if the model's own chat template is that one. If not, give it as --chat_template:"
        " another template changes what is trained."
    ),
    "max_samples": KeyRule(advice=_IN_SOURCE % "limit: N"),
    "dataset_config": KeyRule(advice=_IN_SOURCE % "name: CONFIG"),
    "dataset_train_split": KeyRule(advice=_IN_SOURCE % "split: SPLIT"),
    "dataset_test_split": KeyRule(advice="Use --eval_dataset '{path: NAME, split: SPLIT}'."),
    "special_tokens": KeyRule(
        advice="No pad token is needed. Name new tokens in --train_tokens. The other roles stay as the"
        " model's tokenizer has them, so setting one here changes what is trained."
    ),
    "tokenizer_config tokenizer_name": KeyRule(
        advice="Put that tokenizer's files in the model's folder. Without them other tokens are trained on."
    ),
    "data_seed": KeyRule(advice="Use --seed, which also fixes the adapter's start and dropout."),
    "cosine_min_lr_ratio": KeyRule(advice=_MIN_LEARNING_RATE),
    "evals_per_epoch": KeyRule(
        advice="Use --eval_steps, in updates or as a share of the run. The default is once an epoch."
    ),
    "saves_per_epoch": KeyRule(
        advice="Use --save_steps, in updates or as a share of the run. The default is once an epoch."
    ),
    "use_cpu no_cuda": KeyRule(
        no_op_values=(False,), advice="Remove it, and set CUDA_VISIBLE_DEVICES= (empty) to train on the CPU."
    ),
    "use_wandb": KeyRule(advice="Use --report_to wandb, if you want it."),
    "use_tensorboard": KeyRule(advice="Use --report_to tensorboard, if you want it."),
    "default_system_message": KeyRule(
        "system_prompt", advice="Remove it, or give system_prompt, which replaces a row's own too."
    ),
    "loraplus_lr_ratio": KeyRule(
        advice="Both of an adapter's matrices have one learning rate, so a run without it may give another result."
    ),
    "pissa_init": KeyRule(
        advice="Adapters start as peft's do by default. Make the start with peft, and give --init_adapter."
    ),
    "relora": KeyRule(
        advice="An adapter is not merged and restarted within a run, so the result may differ."
    ),
    "unfrozen_parameters": KeyRule(
        advice="Parts of a model are trained only beside an adapter: use --lora_targets,"
        " --lora_modules_to_save or --train_vision."
    ),
    "pretraining_dataset": KeyRule(
        advice="Nothing is streamed here. Name as much of the corpus as fits on disk in `dataset`, by data_files."
    ),
    "model_config": KeyRule(
        advice="The model's config.json is taken as it is. Only trained routers get a load-balancing loss."
    ),
    "qat nvfp4_merge_aware use_onebitllms": KeyRule(
        advice="Quantisation-aware training in that form isn't here, so the weights may lose more when quantised."
    ),
    "use_galore use_apollo use_badam use_adam_mini use_muon optim_config lisa_n_layers": KeyRule(
        advice="That way to optimise isn't here. Choose among those of --optim, which gives another result."
    ),
    "use_dft use_dft_loss use_eaft use_eaft_loss use_asft_loss": KeyRule(
        advice="sft weighs all tokens alike. Write another loss on the engine."
    ),
    "kd_ce_alpha": KeyRule(
        no_op_values=(0,), advice="distill has no cross-entropy term beside the divergence."
    ),
    "kd_alpha kd_normalize_topk kd_online_*": KeyRule(
        needless="distill learns the teacher's whole distribution"
    ),
    "accelerate_config num_processes": KeyRule(
        advice="Remove it, and give it to `accelerate launch`. The number of ranks multiplies their batch sizes."
    ),
    # GRPO's keys that are done in another way here, or not at all.
    "trl": KeyRule(advice="Give its keys, such as beta, beside the others."),
    "steps_per_generation generation_batch_size": KeyRule(advice=_ONE_BATCH),
    "max_prompt_length": KeyRule(
        advice="No prompt has a limit of its own, here or in TRL 1.20. Remove it: --max_length bounds a prompt"
        " and its completion together."
    ),
    "top_k": KeyRule(no_op_values=(0, -1), advice=_PLAIN_SAMPLING),
    "min_p": KeyRule(no_op_values=(0,), advice=_PLAIN_SAMPLING),
    "repetition_penalty": KeyRule(no_op_values=(1,), advice=_PLAIN_SAMPLING),
    "generation_kwargs": KeyRule(no_op_values=({},), advice=_PLAIN_SAMPLING),
    "vllm_structured_outputs_regex vllm_guided_decoding_regex": KeyRule(advice=_PLAIN_SAMPLING),
    "delta off_policy_mask_threshold": KeyRule(
        advice="Only --epsilon and --epsilon_high limit an update, so a run without it may give another result."
    ),
    "multi_objective_aggregation": KeyRule(
        no_op_values=("sum_then_normalize",),
        advice="Rewards are summed by --reward_weights and then normalised. GDPO's other order isn't here.",
    ),
    "reward_model_name_or_path": KeyRule(advice="Name it in --reward_funcs, before any functions."),
    "reward_processing_classes": KeyRule(
        advice="A reward model reads by the tokenizer that is saved with it."
    ),
    "rollout_func environment_factory": KeyRule(
        advice="grpo writes the completions itself. Give the functions that the model may call as --tools."
    ),
}
FOREIGN_KEYS = {key: rule for keys, rule in _RULES.items() for key in keys.split()}
"""The rule of each key, or of each pattern of keys."""


def find_key_rule(key: str) -> KeyRule:
    """The rule for a key of another trainer. That of an unknown key is empty."""
    matches = (rule for pattern, rule in FOREIGN_KEYS.items() if fnmatch.fnmatchcase(key, pattern))
    return FOREIGN_KEYS.get(key) or next(matches, KeyRule())


def detect_config_trainer(keys: Collection[str]) -> str | None:
    """The trainer whose config has these keys, or None if it may be one of ours."""
    if "base_model" in keys:
        return AXOLOTL if "datasets" in keys or "pretraining_dataset" in keys else None
    if "model" in keys and "train_dataset" in keys:
        return LLAMA_FACTORY_V1
    found = next((name for name, own in _TRAINER_SIGNATURE_KEYS.items() if not own.isdisjoint(keys)), None)
    return found or (TRL if "datasets" in keys and "model_name_or_path" in keys else None)


def translate_method_keys(values: Mapping[str, object]) -> dict[str, object] | None:
    """The flags for the keys that choose LoRA and quantisation, or None for a method that isn't here.

    They are read together, since the default here is QLoRA, which the other trainers must be asked for.
    """
    kinds = {str(values[key]).lower() for key in ADAPTER_KIND_KEYS if key in values}
    bits = values.get("quantization_bit")
    if kinds - {"lora", "qlora", "true", "full", "false", "none"} or bits not in (None, 4, 8):
        return None
    flags: dict[str, object] = {"lora_r": 0} if kinds & {"full", "false", "none"} else {}
    quant_type = values.get("bnb_4bit_quant_type") or values.get("quantization_type")
    # The type asks for 4 bits only where it stands alone: TRL writes one beside `load_in_4bit: false` too.
    stands_alone = quant_type and len(values.keys() & _METHOD_KEYS) == 1
    if values.get("load_in_4bit") or bits == 4 or "qlora" in kinds or stands_alone:
        return flags | {"quantization": quant_type or "nf4"}
    return flags | {"quantization": "int8" if values.get("load_in_8bit") or bits == 8 else "none"}


def find_equivalent_flag(key: str, flags: Collection[str]) -> str | None:
    """Find the flag that `key` stands for, or is a misspelling of."""
    key = key.replace("-", "_")
    rule = find_key_rule(key)
    if rule.flag or rule.advice or rule.no_op_values or key in _METHOD_KEYS:
        return rule.flag if rule.flag in flags else None
    return next(iter(difflib.get_close_matches(key, flags, n=1, cutoff=0.75)), None)


def advise_on_unknown_key(key: str, given: Mapping[str, object], flags: Mapping[str, Field[object]]) -> str:
    """Word the fix for a key that is no flag, from its value and the other keys in `given`.

    `flags` are the command's, by each name. Advice about training is for the commands that take training's flags.
    """
    values = {name.replace("-", "_"): _parse_yaml_scalar(value) for name, value in given.items()}
    key = key.replace("-", "_")
    if key in flags:
        return f"Did you mean --{key}?"
    if "adapter" in flags:
        values.pop("adapter", None)  # Ours names a folder.
    if ("lora_r" in flags or key.endswith("token")) and (advice := _advise_on_training_key(key, values)):
        return advice
    flag = find_equivalent_flag(key, flags)
    if flag is None:
        return f"{_NO_EQUIVALENT} --help lists the flags."
    rule, value = find_key_rule(key), values[key]
    if not rule.flag:
        return f"Did you mean --{flag}? If it is another setting, a run without it may give another result."
    for other, other_value in values.items():
        other_flag = flags[other].name if other in flags else find_key_rule(other).flag
        if other_flag == flag and other_value not in (None, value):
            return f"Both it and {other} are --{flag} here. They differ, so keeping one changes the run."
    caveat = rule.caveat
    if flag == "eval_fraction" and isinstance(value, int | float) and value >= 1:
        caveat = f"It takes a share of the rows, not a count: divide {value} by their number."
    elif flag == "lora_targets" and value == "all":
        caveat = "There, all is all-linear, the default."
    return f"Did you mean --{flag}? {caveat}"


def _advise_on_training_key(key: str, values: Mapping[str, object]) -> str | None:
    if key in _METHOD_KEYS:
        return _advise_on_method_keys(values)
    rule, value = find_key_rule(key), values[key]
    sets_only_padding = key == "special_tokens" and isinstance(value, Mapping) and set(value) == {"pad_token"}
    if value is None or rule.is_ignorable(value) or sets_only_padding:
        return _HARMLESS
    if key == "stage" and value == "pt":
        return "Remove it if the rows are plain text, which is learned whole. Of others, only answers are learned."
    if rule.no_op_values and not (rule.advice or rule.caution):
        return f"Here it is always {str(rule.no_op_values[0]).lower()}, so removing it changes the run."
    return rule.advice or rule.caution


def _advise_on_method_keys(values: Mapping[str, object]) -> str:
    keys = ", ".join(key for key in _METHOD_KEYS if key in values)
    flags = translate_method_keys(values)
    if flags is None:
        return f"Here there is LoRA on a base of 4, 8 or 16 bits, or a full fine-tune. {_NO_EQUIVALENT}"
    if "lora_r" in flags:
        return f"Use --lora_r 0 in place of {keys}: that trains every weight, and the default here is QLoRA."
    if "quantization" in values:
        return f"Remove {keys}: --quantization {values['quantization']} says how the base is stored."
    if flags["quantization"] in ("fp4", "int8"):
        return f"Use --quantization {flags['quantization']} in place of {keys}."
    if flags["quantization"] == "none":
        return f"Use --quantization none in place of {keys}, to keep the base unquantised. The default here is 4 bits."
    return f"Remove {keys}: LoRA on a 4-bit base (--quantization nf4) is the default."


def _parse_yaml_scalar(value: object) -> object:
    """Give a value its YAML type. Flags, and the scalars of a config file, arrive as text."""
    if isinstance(value, str):
        with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
            return value if (typed := yaml.safe_load(value)) is None else typed
    return value
