"""The machine under us: its CPUs and memory, the C library, and worker processes."""
