# A one-update smoke test of LoRA with no quantisation, so bitsandbytes needn't be installed. Made for ROCm.
#
#   result = qlora_dist.finetune(config="recipes/qwen_lora_rocm.yaml", resume="never")
#   print(result.device_name, result.train_seconds, result.train_loss)
base_model: Qwen/Qwen2.5-0.5B-Instruct
quantization: none
dtype: bfloat16

dataset: {path: yahma/alpaca-cleaned, split: "train[:16]"}
prompt_template: alpaca_no_preamble  # Starts at "### Instruction:".
completion_only: false
max_length: 512

lora_r: 8
lora_alpha: 16
lora_dropout: 0.05
lora_targets: [q_proj, k_proj, v_proj, o_proj]

per_device_batch_size: 2
gradient_accumulation_steps: 4
learning_rate: 2e-4
max_steps: 1
warmup_steps: 2  # At most: a run's last update is never part of its warm-up.
gradient_checkpointing: true

save_strategy: "no"
