"""The direct engine: worker processes decode each sample once, straight into a reused shared buffer.

loader.py     DirectLoader, which runs each pass on a ring
schedule.py   which batches the next pass has
state.py      how far it has come, as that is saved
samplers.py   a user's sampler in place of the plan
views.py      the loader as training frameworks look for it
ring.py       which worker makes which batch, and which buffer is whose
landing.py    from a buffer to the caller: views, pinned copies, or copies on a device
worker.py     a worker process
line.py       messages to and from it
builder.py    what a worker does for an epoch and for a batch
lane.py       the samples of a batch, from whichever dataset each is in
readahead.py  overlapping the reads of slow storage
wav_batch.py  a shorter way for a batch of plain WAV files
assemble.py   samples into a buffer
kernel.py     the inner loops of that
slot.py       one buffer
"""
