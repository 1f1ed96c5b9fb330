# Every rank holds the whole model. MULTI_GPU works on CPU ranks too.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2  # Raise it here, or with `accelerate launch --num_processes N`.
mixed_precision: "no"  # Leaves --dtype at auto.
