# Would a text-to-speech model with a 150 ms step wait for 24 kHz audio?
version: 1
annotations: [wavs, speech_tokens]
sample_rate: 24000
batch_size: 32
step_time: 0.15
accum_steps: 4
max_seconds: 5
cache: [warm, cold]
