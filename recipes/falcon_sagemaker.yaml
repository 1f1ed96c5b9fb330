# QLoRA on Falcon 7B as a SageMaker training job, through the entry in launch/. docs/platforms.md has the set-up.
base_model: tiiuae/falcon-7b
quantization: nf4
dtype: bfloat16

# Two save_to_disk folders of pre-tokenised `input_ids`. The job's channels replace both paths.
dataset: data/falcon/train
eval_dataset: data/falcon/test

lora_r: 8
lora_alpha: 32
lora_dropout: 0.05
lora_targets: [query_key_value, dense, dense_h_to_4h, dense_4h_to_h]

per_device_batch_size: 8
num_epochs: 1
learning_rate: 2e-4
warmup_steps: 0
gradient_checkpointing: true

save_strategy: "no"
report_to: tensorboard
logging_steps: 2

# The eval gate runs once, at the end. A model that fails it is not published.
eval_strategy: "no"
max_eval_loss: 2
