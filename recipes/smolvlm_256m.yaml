# SmolVLM 256M on one card of 8 GiB. It learns from text, and still sees afterwards.
#
#   qlora-dist sft --config recipes/smolvlm_256m.yaml --dataset train.jsonl
base_model: HuggingFaceTB/SmolVLM-256M-Instruct
dtype: bfloat16
max_length: 2048
eval_fraction: 0.05
merge: true
