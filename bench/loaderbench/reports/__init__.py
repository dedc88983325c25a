"""Pure functions from a result to a document, and the document's renderers. Nothing here imports torch."""
