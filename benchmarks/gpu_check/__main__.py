import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # It is run as a folder, with nothing installed.
    from gpu_check.command import main

    sys.exit(main())
