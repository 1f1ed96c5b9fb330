# FSDP1, for comparison with older set-ups. fsdp.yaml gives the same run faster and in less memory.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 1
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_state_dict_type: FULL_STATE_DICT
num_machines: 1
num_processes: 2  # Raise it here, or with `accelerate launch --num_processes N`.
mixed_precision: "no"  # Leaves --dtype at auto.
