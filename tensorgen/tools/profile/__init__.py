"""`tensorgen profile`: timing a loader, and finding its bottleneck."""
