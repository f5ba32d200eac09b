#!/usr/bin/env python3
"""Measure tensorgen beside its peers and the limit, in one run. docs/benchmark.md gives the method.

It needs the extras `dev`, `filters`, `images` and `torch`, and a machine that is doing nothing else. The peers tf.data
and LitData are skipped without the `benchmark` extra.
"""

if __name__ == "__main__":
    # Every spawned process imports this file, and a peer's workers should not pay for importing tensorgen.
    from bench.command import main

    main(__doc__)
