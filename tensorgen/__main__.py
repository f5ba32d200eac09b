"""`python -m tensorgen` is the `tensorgen` command."""

import sys

from tensorgen.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
