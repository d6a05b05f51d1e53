"""`python -m vbrefine`."""

import sys

from vbrefine.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
