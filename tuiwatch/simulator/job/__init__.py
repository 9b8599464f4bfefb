"""This package runs inside a simulated trial, on the standard library alone. It patches libraries as they load."""
