"""The saved schema, and reports as pure functions of it. Nothing here imports torch."""
