"""Measuring a loader, and saying what holds it back."""
