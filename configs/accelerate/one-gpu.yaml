# accelerate launch --config_file configs/accelerate/one-gpu.yaml bench/run.py /data -a wavs speech_tokens
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: "no"
use_cpu: false
