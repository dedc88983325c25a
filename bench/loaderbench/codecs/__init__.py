"""From a file's bytes to a value. ``registry.py`` lists the codecs, and ``base.py`` says what one is."""
