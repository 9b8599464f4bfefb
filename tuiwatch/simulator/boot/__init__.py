"""This folder is on the PYTHONPATH of a simulated trial."""
