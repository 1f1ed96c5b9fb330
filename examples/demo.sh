#!/usr/bin/env bash
# Teaches a small chat model to sort support tickets, and scores its answers before and after.
set -euo pipefail
cd "$(dirname "$0")/.."

model=HuggingFaceTB/SmolLM2-135M-Instruct
output="output-demo"
ticket="I was billed twice for my order this month."

# Two ranks on a CPU, else one for each GPU.
ranks=$(python -c 'import torch; print(torch.cuda.device_count() or 2)')

before=$(qlora-dist generate --base_model "$model" --prompt "$ticket" --max_new_tokens 40)

accelerate launch --config_file accelerate_configs/fsdp.yaml --num_processes "$ranks" -m qlora_dist.sft \
    --base_model "$model" --dataset examples/tickets.jsonl --eval_fraction 0.3 --eval_metric json_match \
    --global_batch_size 8 --learning_rate 1e-3 --num_epochs 4 --output_dir "$output"

after=$(qlora-dist generate --adapter "$output" --prompt "$ticket" --max_new_tokens 40)

printf '\nTicket: %s\nBefore: %s\nAfter:  %s\n' "$ticket" "$before" "$after"
python - "$output/result.json" <<'END'
import json, sys
result = json.load(open(sys.argv[1]))
before, after = (result[when]["json_match"] for when in ("base_metrics", "eval_metrics"))
print(f"\nHeld-out tickets sorted rightly: {before:.0%} before, {after:.0%} after.")
END
