"""Estimates what a training step needs."""
