# ZeRO-3 shards the weights too.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
num_machines: 1
num_processes: 2  # Raise it here, or with `accelerate launch --num_processes N`.
mixed_precision: "no"  # Leaves --dtype at auto.
