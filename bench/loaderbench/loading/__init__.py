"""From a catalog to batches: the plan, the pipeline, collation and the loaders that users train with."""
