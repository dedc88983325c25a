# How throughput grows with workers: loaderbench /data --config configs/workloads/workers.yaml
version: 1
annotations: [wavs, speech_tokens]
num_workers: [0, 2, 4, 8]
