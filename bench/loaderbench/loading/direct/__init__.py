"""The direct engine: worker processes decode each sample once, straight into a reused shared buffer.

loader.py     DirectLoader, which plans each epoch and runs it on a ring
ring.py       which worker makes which batch, and which buffer is whose
worker.py     a worker process, and the line to it
builder.py    what a worker does for an epoch and for a batch
readahead.py  overlapping the reads of slow storage
assemble.py   samples into a buffer
kernel.py     the inner loop for PCM16
slot.py       one buffer
"""
