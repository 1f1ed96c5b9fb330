# Qwen3-VL 8B on one GPU of 16 GiB. It trains on text, and keeps its vision encoder.
#
#   qlora-dist sft --config recipes/qwen3_vl_8b.yaml --dataset train.jsonl
base_model: Qwen/Qwen3-VL-8B-Instruct
dtype: bfloat16
max_length: 4096
eval_fraction: 0.05
merge: true
