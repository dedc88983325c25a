"""The runner, which sets cases up on every rank, and runs their epochs in turn."""
