# SmolVLM 256M on one GPU of 8 GiB. For images, see smolvlm_pictures.yaml.
#
#   qlora-dist sft --config recipes/smolvlm_256m.yaml --dataset train.jsonl
base_model: HuggingFaceTB/SmolVLM-256M-Instruct
dtype: bfloat16
max_length: 2048
eval_fraction: 0.05
merge: true
