"""The data model: layouts, numbered samples, their value sources, selections and mixtures. It scans nothing."""
