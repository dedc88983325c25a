"""From annotation folders to batches: the index, the dataset and collation."""
