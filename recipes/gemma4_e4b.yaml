# Gemma 4 E4B on one GPU of 16 GiB.
#
#   qlora-dist sft --config recipes/gemma4_e4b.yaml --dataset train.jsonl
base_model: google/gemma-4-E4B-it
dtype: bfloat16
max_length: 2048
eval_fraction: 0.05
merge: true
