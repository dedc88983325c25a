"""Bytes from a path or a URL."""
