# accelerate launch --config_file configs/accelerate/eight-gpus.yaml bench/run.py /data -a wavs speech_tokens
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
gpu_ids: all
mixed_precision: "no"
use_cpu: false
