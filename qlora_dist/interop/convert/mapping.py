"""What becomes of each key, beyond the names that any refusal already knows (`config/parsing/foreign_keys.py`)."""

from qlora_dist.config.parsing import foreign_keys
from qlora_dist.config.parsing.foreign_keys import AXOLOTL, LLAMA_FACTORY, TRL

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
RENAMED = foreign_keys.RENAMED | {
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
    "it has no effect here": " ".join(foreign_keys.NO_EFFECT),
}
NEEDLESS_PLUGINS = ("CutCrossEntropy", "Liger", "Kernels", "SwanLab", "ExpertParallel")

# Why a key that changes what is trained can't be kept, where there is more to say than that.
UNSUPPORTED = foreign_keys.ADVICE | {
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
