"""Samples as users handle them: built from files, looked into, selected, split and mixed."""
