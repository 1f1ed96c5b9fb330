# ZeRO-2 shards the optimizer's state and the gradients.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  deepspeed_multinode_launcher: standard
num_machines: 1
num_processes: 2  # Raise it here, or with `accelerate launch --num_processes N`.
mixed_precision: "no"  # Leaves --dtype at auto.
