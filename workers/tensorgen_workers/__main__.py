"""The entry point of a worker process."""

import sys

from tensorgen_workers.worker import main

if __name__ == "__main__":
    main(sys.argv[1])
