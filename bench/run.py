"""The entry point for launchers: ``accelerate launch bench/run.py DATA -a wavs speech_tokens``."""

import sys

from loaderbench.cli import main

if __name__ == "__main__":
    sys.exit(main())
