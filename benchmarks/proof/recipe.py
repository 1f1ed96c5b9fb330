"""What both trainers are asked to do."""

LORA_R, LORA_ALPHA = 16, 32
LEARNING_RATE = 2e-4
WARMUP_SHARE = 0.03
UPDATE_SIZE = 16
SEED = 42
