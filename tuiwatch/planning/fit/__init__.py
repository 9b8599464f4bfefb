"""Measures configurations by running them."""
