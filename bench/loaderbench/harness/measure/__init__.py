"""The timing loop and what surrounds it: ranks, the page cache and the machine's resources."""
