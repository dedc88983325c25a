"""The saved schema, its statistics and its summaries. Nothing here imports torch."""
