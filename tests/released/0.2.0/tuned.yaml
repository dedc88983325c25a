version: 1
data: /data/corpus
annotations:
- wavs
- codes
- extra
- text
missing: keep
batch_size: 1
epochs: 2
max_seconds: 0.05
num_workers: 0
prefetch_factor: 2
decoder: fast
