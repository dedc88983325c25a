# Two machines of eight GPUs. On each, with its own K from 0:
#   accelerate launch --config_file configs/accelerate/multi-node.yaml --machine_rank K --main_process_ip FIRST_HOST \
#       bench/run.py /data -a wavs speech_tokens
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 2
num_processes: 16
main_process_port: 29500
rdzv_backend: static
same_network: true
gpu_ids: all
mixed_precision: "no"
use_cpu: false
