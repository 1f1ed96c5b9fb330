# GRPO on a laptop's CPU, in five minutes: the reward is whether a short completion ends on the right number.
# docs/grpo.md has the results.
#
#   pip install reasoning-gym && python recipes/grpo_arithmetic.py > sums.jsonl
#   qlora-dist grpo --config recipes/grpo_arithmetic.yaml --dataset sums.jsonl --output_dir sums
objective: grpo
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
reward_funcs: final_number
num_generations: 8
max_completion_length: 24
global_batch_size: 4
max_steps: 30
learning_rate: 2.0e-4
lr_scheduler_type: constant
eval_fraction: 0.33
