# Mistral Small 3.1 24B on one GPU of 24 GiB.
#
#   qlora-dist sft --config recipes/mistral3_24b.yaml --dataset train.jsonl
base_model: mistralai/Mistral-Small-3.1-24B-Instruct-2503
dtype: bfloat16
max_length: 4096
eval_fraction: 0.05
merge: true
