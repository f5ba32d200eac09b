"""What the commands `inspect`, `check`, `repack` and `profile` compute: plain data, which `cli` prints."""
