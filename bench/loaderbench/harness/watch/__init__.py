"""A passive recorder of someone else's training loop. docs/architecture.md shows how its parts fit."""
