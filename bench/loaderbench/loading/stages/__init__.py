"""From rows to a batch: read, decode, crop, transform and collate."""
