# GRPO on a laptop's CPU: find who likes what among a few statements, and reply with the name alone.
# docs/grpo.md has the results.
#
#   pip install reasoning-gym && python recipes/grpo_needle.py > needle.jsonl
#   qlora-dist grpo --config recipes/grpo_needle.yaml --dataset needle.jsonl --output_dir needle
objective: grpo
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
reward_funcs:
  - recipes/grpo_needle.py:correct
  - recipes/grpo_needle.py:closeness
  - recipes/grpo_needle.py:brevity
num_generations: 8
max_completion_length: 16
global_batch_size: 4
max_steps: 30
learning_rate: 5.0e-4
lr_scheduler_type: constant
eval_fraction: 0.1
eval_metric: exact_match
