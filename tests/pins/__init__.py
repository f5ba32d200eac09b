"""What the first release gave, recorded from its commit. No change may alter these values.

`record.py` wrote everything in `released/`. The cases use only the public interface, so they run on any commit.
"""
