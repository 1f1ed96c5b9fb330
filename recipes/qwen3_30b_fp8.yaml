# Qwen3 30B-A3B, as it ships in FP8, on one GPU of 24 GiB.
#
#   qlora-dist sft --config recipes/qwen3_30b_fp8.yaml --dataset train.jsonl
base_model: Qwen/Qwen3-30B-A3B-FP8
dtype: bfloat16
lora_targets: attention  # With all-linear the experts get adapters too, on a larger GPU.
max_length: 4096
eval_fraction: 0.05
merge: true
