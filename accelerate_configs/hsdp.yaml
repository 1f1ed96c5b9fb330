# HSDP: the base weights are sharded within a node and replicated across nodes. --shard_group_size sets another group.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_sharding_strategy: HYBRID_SHARD
num_machines: 1
num_processes: 2  # Raise it here, or with `accelerate launch --num_processes N`.
mixed_precision: "no"  # Leaves --dtype at auto.
