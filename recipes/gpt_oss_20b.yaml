# gpt-oss 20B, as it ships in MXFP4, on one GPU of 16 GiB.
#
#   qlora-dist sft --config recipes/gpt_oss_20b.yaml --dataset train.jsonl
base_model: openai/gpt-oss-20b
dtype: bfloat16
lora_targets: attention  # With all-linear the experts get adapters too, on a larger GPU.
max_length: 2048
eval_fraction: 0.05
merge: true
