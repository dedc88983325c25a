"""What the samples are, and where each of their fields is kept."""
