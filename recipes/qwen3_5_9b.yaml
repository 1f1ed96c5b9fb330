# Qwen3.5 9B on one GPU of 16 GiB, with long examples. Its recurrent layers are much faster with
# `pip install flash-linear-attention causal-conv1d`.
#
#   qlora-dist sft --config recipes/qwen3_5_9b.yaml --dataset train.jsonl
base_model: Qwen/Qwen3.5-9B
dtype: bfloat16
max_length: 8192
eval_fraction: 0.05
merge: true
