"""Corpora as they ship: manifests, well-known folder layouts, and other people's tars and Parquet files."""
