"""Which samples go into which batch, on which rank. Nothing here reads a sample."""
