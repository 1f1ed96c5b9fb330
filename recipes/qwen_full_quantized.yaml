# A full fine-tune of Qwen2 0.5B on MetaMathQA, with torchao's quantised training to switch on.
#
#   qlora-dist sft --config recipes/qwen_full_quantized.yaml
base_model: Qwen/Qwen2-0.5B-Instruct
lora_r: 0
dtype: bfloat16

dataset: meta-math/MetaMathQA
ignore_columns: original_question  # `query` is a rewording of it.
prompt_template: |-
  Below is an instruction that describes a task. Write a response that appropriately completes the request.

  ### Instruction:
  {query}

  ### Response: Let's think step by step. {response}
completion_only: false
max_length: 2048

per_device_batch_size: 1
learning_rate: 1e-4
lr_scheduler_type: constant
warmup_steps: 0
max_grad_norm: 0
max_steps: 1000
save_steps: 1000
gradient_checkpointing: true

report_to: wandb  # Each line has the gradient norm and the peak memory.
logging_steps: 50

# Off here.
freeze_embeddings: false
compile: false
quantized_training: none  # Or int8_weights, int8_mixed or bitnet.
optim: adamw_torch_fused  # Or adamw_torch_8bit or adamw_torch_4bit, with optim_args such as {block_size: 128}.
