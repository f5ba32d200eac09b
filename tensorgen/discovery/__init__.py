"""Start-up: from paths and fields to numbered samples, or to one clear error."""
