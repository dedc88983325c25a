"""The direct engine: worker processes decode each sample once, straight into a reused shared buffer.

loader.py     DirectLoader: which samples, in what order
ring.py       the workers, and which buffer is whose
worker.py     what a worker does with a request
assemble.py   samples into a buffer
kernel.py     the inner loop for PCM16
    readahead.py  overlapping the reads of slow storage
slot.py       one buffer
"""
