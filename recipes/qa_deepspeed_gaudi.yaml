# Questions and answers from a spreadsheet, under DeepSpeed, merged at the end.
#
#   torchrun --nproc_per_node 8 -m qlora_dist.sft --config recipes/qa_deepspeed_gaudi.yaml \
#       --base_model MODEL --dataset questions.csv
#
# On Gaudi, which has no bitsandbytes optimizers, add --optim adamw_torch.
# For a full fine-tune, add --lora_r 0 --merge false.
base_model: meta-llama/Llama-3.1-8B-Instruct
quantization: none
dtype: bfloat16
deepspeed: deepspeed_configs/zero2.json

dataset: data/questions.csv  # With the columns `question` and `answer`.
max_length: 500

lora_targets: all-linear

optim: paged_adamw_32bit
warmup_epochs: 1
gradient_checkpointing: false

# Five model-only checkpoints. They can't be resumed.
save_steps: 0.2
save_only_model: true
save_total_limit: 0
eval_strategy: "no"
merge: true
