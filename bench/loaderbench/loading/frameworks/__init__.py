"""What accelerate, Lightning and the Hugging Face Trainer need in order to treat a DirectLoader as a DataLoader."""
