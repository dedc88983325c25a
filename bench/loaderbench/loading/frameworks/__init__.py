"""What accelerate, Lightning and the Hugging Face Trainer need in order to treat a DirectLoader as a DataLoader."""


def install() -> None:
    """Patch each framework now, or as soon as the program imports it. Other loaders pass through unchanged."""
    from loaderbench.loading.frameworks import accelerate, lightning, trainer

    for framework in (accelerate, lightning, trainer):
        framework.install()
