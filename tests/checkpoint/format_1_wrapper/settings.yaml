dtype: float32
global_batch_size: 3
max_steps: 5
warmup_steps: 1
learning_rate: 0.01
lora_r: 2
