dataset: [chats.jsonl, passages.jsonl, tickets.jsonl]
chat_template: template.jinja
eval_fraction: 0.25
max_length: 140
dtype: float32
global_batch_size: 4
max_steps: 6
eval_steps: 3
warmup_steps: 1
learning_rate: 0.01
lora_r: 2
report_prompts: 0
