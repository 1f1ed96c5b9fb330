# Gemma 3 12B on one GPU of 24 GiB. Accept its terms on the hub first.
#
#   qlora-dist sft --config recipes/gemma3_12b.yaml --dataset train.jsonl
base_model: google/gemma-3-12b-it
dtype: bfloat16
max_length: 4096
eval_fraction: 0.05
merge: true
