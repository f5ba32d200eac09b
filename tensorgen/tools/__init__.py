"""Inspecting, checking and repacking files. Each tool gives plain data, which the command line shows."""
