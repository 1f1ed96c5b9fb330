# QLoRA on Mistral 7B, sharded over the GPUs of a node.
#
#   accelerate launch --config_file accelerate_configs/fsdp.yaml -m qlora_dist.sft \
#       --config recipes/mistral_qlora_fsdp.yaml --dataset my_folder
#
# An FSDP1 accelerate file works too, at the cost that the run states when it starts.
base_model: mistralai/Mistral-7B-v0.3
quantization: nf4  # Double-quantised, and stored as the compute dtype.
dtype: bfloat16

# A save_to_disk folder with `train` and `test`. Its `text` has <s> and </s> already, so none is added.
dataset: data/mistral
overlong: truncate

lora_r: 16
lora_alpha: 8
lora_dropout: 0.05
lora_targets: [q_proj, k_proj, v_proj, o_proj]

per_device_batch_size: 4
num_epochs: 3
learning_rate: 2e-4
warmup_steps: 0.03
gradient_checkpointing: true

eval_strategy: epoch
save_strategy: epoch
save_total_limit: 2

# Off here. To supervise the completions alone, set completion_only to true and uncomment both markers.
completion_only: false
# response_template: "[/INST]"
# instruction_template: "[INST]"
packing: false
neftune_noise_alpha: 0
