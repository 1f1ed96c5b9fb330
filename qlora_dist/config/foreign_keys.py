"""The config keys of Axolotl, TRL and LLaMA-Factory, and what each of them becomes here."""

import contextlib
import difflib
import fnmatch
from collections.abc import Collection, Mapping
from dataclasses import Field

import yaml

AXOLOTL, LLAMA_FACTORY, TRL = "Axolotl", "LLaMA-Factory", "TRL"
# Keys that only one of them has.
_TRAINER_SIGNATURE_KEYS = {
    LLAMA_FACTORY: {"stage", "finetuning_type", "cutoff_len", "lora_rank", "lora_target", "template"},
    TRL: {"dataset_name", "use_peft", "dataset_train_split"},
}

_HARMLESS = "Remove it: that doesn't change what is trained."
_NO_EQUIVALENT = "Nothing here does that, so a run without it may give another result than was meant."


def detect_config_trainer(keys: Collection[str]) -> str | None:
    """Whose config has these keys."""
    if "base_model" in keys:
        return AXOLOTL if "datasets" in keys or "pretraining_dataset" in keys else None
    found = next((name for name, own in _TRAINER_SIGNATURE_KEYS.items() if not own.isdisjoint(keys)), None)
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


def find_equivalent_flag(name: str, flags: Collection[str]) -> str | None:
    """Find the flag that `name` stands for, or is a misspelling of."""
    name = name.replace("-", "_")
    if name in ADVICE or name in ALREADY_SO or name in METHOD_KEYS:
        return None
    if name in RENAMED:
        return RENAMED[name] if RENAMED[name] in flags else None
    return next(iter(difflib.get_close_matches(name, flags, n=1, cutoff=0.75)), None)


def advise_on_unknown_key(name: str, given: Mapping[str, object], flags: Mapping[str, Field[object]]) -> str:
    """Word the fix for the unknown key `name`, from its value and the other keys in `given`.

    `flags` are the command's, by each name. Advice about training is for the commands that take training's flags.
    """
    values = {key.replace("-", "_"): _parse_yaml_scalar(value) for key, value in given.items()}
    name = name.replace("-", "_")
    if name in flags:
        return f"Did you mean --{name}?"
    if "adapter" in flags:
        values.pop("adapter", None)  # Ours names a folder.
    if ("lora_r" in flags or name.endswith("token")) and (advice := _advise_training(name, values)):
        return advice
    flag = find_equivalent_flag(name, flags)
    if flag and name in RENAMED:
        for other, value in values.items():
            is_rival = flag == (flags[other].name if other in flags else RENAMED.get(other))
            if is_rival and value not in (None, values[name]):
                return f"Both it and {other} are --{flag} here. They differ, so keeping one changes the run."
        return f"Did you mean --{flag}? {_carry_value(name, values[name])}"
    if flag:
        return f"Did you mean --{flag}? If it is another setting, a run without it may give another result."
    return f"{_NO_EQUIVALENT} --help lists the flags."


def _advise_training(name: str, values: Mapping[str, object]) -> str | None:
    value = values[name]
    if name in METHOD_KEYS:
        return _advise_method(values)
    is_idle = value is None or value in ALREADY_SO.get(name, ())
    if is_idle or any(fnmatch.fnmatchcase(name, pattern) for pattern in NO_EFFECT):
        return _HARMLESS
    if name == "special_tokens" and isinstance(value, Mapping) and set(value) == {"pad_token"}:
        return _HARMLESS
    if name == "stage" and value == "pt":
        return "Remove it if the rows are plain text, which is learned whole. Of others, only answers are learned."
    if name in ALREADY_SO and name not in ADVICE:
        return f"Here it is always {str(ALREADY_SO[name][0]).lower()}, so removing it changes the run."
    return ADVICE.get(name)


def _advise_method(values: Mapping[str, object]) -> str:
    """The default here is QLoRA, which the other trainers must be asked for, so the keys are read together."""
    kinds = {str(values[key]).lower() for key in ("adapter", "use_peft", "finetuning_type") if key in values}
    keys = ", ".join(key for key in METHOD_KEYS if key in values)
    bits = values.get("quantization_bit")
    if kinds - {"lora", "qlora", "true", "full", "false", "none"} or bits not in (None, 4, 8):
        return f"Here there is LoRA on a base of 4, 8 or 16 bits, or a full fine-tune. {_NO_EQUIVALENT}"
    if kinds & {"full", "false", "none"}:
        return f"Use --lora_r 0 in place of {keys}: that trains every weight, and the default here is QLoRA."
    if "quantization" in values:
        return f"Remove {keys}: --quantization {values['quantization']} says how the base is stored."
    code = values.get("bnb_4bit_quant_type") or values.get("quantization_type")
    # The code asks for 4 bits only where it stands alone: TRL writes one beside `load_in_4bit: false` too.
    if values.get("load_in_4bit") or bits == 4 or "qlora" in kinds or (code and keys in METHOD_KEYS):
        if code == "fp4":
            return f"Use --quantization fp4 in place of {keys}."
        return f"Remove {keys}: LoRA on a 4-bit base (--quantization nf4) is the default."
    if values.get("load_in_8bit") or bits == 8:
        return f"Use --quantization int8 in place of {keys}."
    return f"Use --quantization none in place of {keys}, to keep the base unquantised. The default here is 4 bits."


def _carry_value(name: str, value: object) -> str:
    flag = RENAMED[name]
    if name == "datasets":
        return (
            "Each entry keeps `path`, `name` and `split`. `type: alpaca` becomes `prompt_template: alpaca`;"
            " for other types the columns tell the shape, so check with `qlora-dist inspect` what is learned."
        )
    if flag == "eval_fraction" and isinstance(value, int | float) and value >= 1:
        return f"It takes a share of the rows, not a count: divide {value} by their number."
    if name == "sequence_len":
        return "It takes the same value. Axolotl drops longer examples; here that takes --overlong drop."
    if flag == "lora_targets" and value == "all":
        return "There, all is all-linear, the default."
    if flag == "init_adapter":
        return "It starts from that adapter; without it, training starts from the base."
    return "It takes the same value."


def _parse_yaml_scalar(value: object) -> object:
    """Flags, and the scalars of a config file, arrive as text."""
    if isinstance(value, str):
        with contextlib.suppress(yaml.YAMLError, ValueError, RecursionError):
            return value if (typed := yaml.safe_load(value)) is None else typed
    return value


# A key that the file leaves out has this value there, which is not what our default gives.
DEFAULTS: dict[str, dict[str, object]] = {
    AXOLOTL: {
        "num_epochs": 1,
        "lr_scheduler": "cosine",
        "micro_batch_size": 1,
        "sequence_len": 512,
        "excess_length_strategy": "drop",
        "val_set_size": 0,
        "bf16": "auto",
    },
    LLAMA_FACTORY: {
        "finetuning_type": "lora",
        "lora_rank": 8,
        "learning_rate": 5e-5,
        "warmup_steps": 0,
        "per_device_train_batch_size": 8,
        "cutoff_len": 2048,
        "val_size": 0,
        "bf16": False,
    },
    TRL: {
        "lora_alpha": 32,
        "lora_dropout": 0.05,
        "lora_target_modules": ["q_proj", "v_proj"],
        "warmup_steps": 0,
        "per_device_train_batch_size": 8,
        "max_length": 1024,
        "bf16": True,
    },
}
TRL_LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6}

# These take the same value under our name.
CONVERTED_NAMES = RENAMED | {
    "adam_eps": "adam_epsilon",
    "dataset_exact_deduplication": "deduplicate",
    "image_max_pixels": "max_image_pixels",
}

# Patterns of keys that don't change what is trained, by the reason.
NEEDLESS = {
    "speed, memory and layout are chosen here": """
        gradient_checkpointing disable_gradient_checkpointing use_reentrant_gc torch_compile torch_compile_*
        *_kernel *_kernels use_scattermoe use_sonicmoe experts_implementation quantize_moe_experts
        llama4_linearized_experts gemma4_hybrid_attn_impl flex_attn_* ple_cpu_offload experimental_skip_*
        expert_parallel_* dp_shard_size dp_replicate_size ddp fsdp fsdp_version use_ray ray_* use_kt kt_*
        dsv4_fp4_grouped_mode sample_packing_* torchdistx_path
    """,
    "it steers the other trainer's plumbing": """
        processor_type skip_prepare_dataset tokenizer_use_* overwrite_output_dir dataset_prepared_path
        video_max_pixels video_fps freeze_mm_modules resize_token_embeddings_to_32x env eot_tokens
        loss_watchdog_* do_causal_lm_eval eval_causal_lm_metrics local_rank
    """,
    "trackers take their settings from the environment": """
        wandb_* swanlab_* use_swanlab trackio_* mlflow_* comet_* use_otel_metrics otel_*
    """,
    "give the token as HF_TOKEN": "hub_token hf_hub_token hf_use_auth_token token",
    "it has no effect here": " ".join(NO_EFFECT),
}
NEEDLESS_PLUGINS = ("CutCrossEntropy", "Liger", "Kernels", "SwanLab", "ExpertParallel")

# Why a key that changes what is trained can't be kept, where there is more to say than that.
UNSUPPORTED = ADVICE | {
    "default_system_message": "Remove it, or give system_prompt, which replaces a row's own too.",
    "loraplus_lr_ratio": "Both of an adapter's matrices have one learning rate.",
    "pissa_init": "Adapters start as peft's do by default. Make the start with peft, and give --init_adapter.",
    "relora": "An adapter is not merged and restarted within a run.",
    "unfrozen_parameters": "Use --lora_targets, --lora_modules_to_save or --train_vision.",
    "tokenized_path": "Tokens are cached by themselves. Remove it, and name the data in `dataset`.",
    "model_config": "The model's config is taken as it is. Change its config.json.",
}

# Axolotl's `alpaca:STYLE`: the text of a row with an input, and of one without.
_TASK = "Below is an instruction that describes a task"
_REQUEST = "Write a response that appropriately completes the request."
_WITH_INPUT = f"{_TASK}, paired with an input that provides further context. {_REQUEST}"
_WITHOUT_INPUT = f"{_TASK}. {_REQUEST}"
ALPACA_STYLES = {
    "alpaca:chat": (
        f"SYSTEM: {_WITH_INPUT}\nUSER: {{instruction}}\n{{input}}\nASSISTANT:",
        f"SYSTEM: {_WITHOUT_INPUT}\nUSER: {{instruction}}\nASSISTANT:",
    ),
    "alpaca:chatml": (
        f"<|im_start|>system\n{_WITH_INPUT}<|im_end|>\n"
        "<|im_start|>user\n{instruction}\n{input}<|im_end|>\n<|im_start|>assistant\n",
        f"<|im_start|>system\n{_WITHOUT_INPUT}<|im_end|>\n"
        "<|im_start|>user\n{instruction}<|im_end|>\n<|im_start|>assistant\n",
    ),
    "alpaca:phi": (
        f"<|system|>\n{_WITH_INPUT}<|end|>\n<|user|>\n{{instruction}}<|end|>{{input}}<|assistant|>",
        f"<|system|>\n{_WITHOUT_INPUT}<|end|>\n<|user|>\n{{instruction}}<|end|>\n<|assistant|>\n",
    ),
}

# The template here that writes a conversation without tools as theirs does.
SAME_TEMPLATES = {
    AXOLOTL: {
        "aya": "cohere",
        "chatml": "chatml",
        "cohere": "cohere",
        "gemma": "gemma",
        "gemma3": "gemma3",
        "llama3": "llama3",
        "mistral_v1": "mistral",
        "qwen2_vl": "qwen2_5_vl",
        "qwen_25": "qwen2_5",
    },
    LLAMA_FACTORY: {"chatml": "chatml", "llama3": "llama3", "qwen": "qwen2_5", "qwen3_nothink": "chatml"},
}
# Any other template is taken for the model's own if the model's name has the template's, or one of these.
TEMPLATE_FAMILIES = {
    "deepseek3": "deepseekv3",
    "gemma4_unified": "gemma4",
    "llama3_2_vision": "llama32",
    "mllama": "llama32",
    "phi_35": "phi35",
    "qwen3_5": "qwen3",
}

# For the manual: the keys that are read together, or whose values are translated.
READ_TOGETHER = {
    "adapter use_peft finetuning_type load_in_4bit load_in_8bit quantization_bit bnb_config_kwargs": (
        "`quantization`, and `lora_r: 0` for a full fine-tune"
    ),
    "bf16 fp16 bfloat16 float16": "`dtype`",
    "rl stage pref_loss pref_ftx rpo_alpha": "`objective`, `loss_type` and `loss_weights`",
    "lora_target_linear lora_target_modules lora_target_parameters lora_target": "`lora_targets`",
    "train_on_inputs train_on_prompt assistant_only_loss completion_only_loss": "`completion_only`",
    "evals_per_epoch saves_per_epoch": "`eval_steps` and `save_steps`, as shares of the run",
    "cosine_min_lr_ratio": "the schedule `cosine_with_min_lr`",
    "fsdp_config": "`offload`",
    "context_parallel_size": "a smaller batch on each rank, for the same update. The plan chooses `sequence_parallel`",
    "use_wandb use_tensorboard wandb_project": "`report_to`",
    "datasets test_datasets dataset dataset_dir max_samples dataset_name dataset_config": (
        "the sources of `dataset` and `eval_dataset`, each with its columns and its template"
    ),
    "media_dir": "each source's `image_folder`",
    "create_new_adapter ref_model ref_model_adapters": "nothing, if the run and its reference start alike",
    "default_system": "`system_prompt`, unless a source has a column of system prompts",
    "chat_template template": "`chat_template`, or the model's own",
}
