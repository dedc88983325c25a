"""Workers, shared buffers and the device. Nothing here knows of datasets or audio."""
