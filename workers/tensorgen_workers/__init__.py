"""Runs a job's tasks in supervised worker processes, or in this one.

This package is internal to tensorgen, and knows nothing of HDF5 or of batches. It imports nothing
here, so that a worker connects to its parent before it pays for NumPy.
"""
