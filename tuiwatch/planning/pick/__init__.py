"""Chooses free GPUs, and keeps other picks off them."""
