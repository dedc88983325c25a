"""The harness, which measures loaders, ours or anyone's. The library never imports it."""
