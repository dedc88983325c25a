# accelerate launch --config_file configs/accelerate/two-cpu-ranks.yaml bench/run.py /data -a wavs speech_tokens
#
# MULTI_GPU is meant: without MPI, MULTI_CPU silently starts a single process. The ranks use the CPU where
# there is no GPU; on a machine that has one, add --device cpu after the annotations.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
main_process_ip: 127.0.0.1
mixed_precision: "no"
use_cpu: false
