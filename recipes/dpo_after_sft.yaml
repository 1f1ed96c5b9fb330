# DPO on top of a fine-tune, and then a merge. docs/preferences.md walks through it.
#
#   qlora-dist sft --base_model MODEL --dataset examples/tickets.jsonl --output_dir tuned
#   qlora-dist dpo --config recipes/dpo_after_sft.yaml --base_model MODEL --init_adapter tuned \
#       --dataset examples/pairs.jsonl --output_dir aligned
objective: dpo
# The second term keeps the chosen completions likely.
loss_type: [sigmoid, sft]
loss_weights: [1.0, 0.2]
beta: 0.1
learning_rate: 2.0e-5
lr_scheduler_type: cosine
warmup_steps: 0.1
num_epochs: 1
global_batch_size: 32
max_length: 2048
eval_fraction: 0.05
eval_steps: 0.2
load_best_model_at_end: true
merge: true
