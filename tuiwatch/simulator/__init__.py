"""This package simulates a GPU beneath the real CUDA build of PyTorch, for `fit --simulate` and for the tests.

`native/` replaces the driver: memory is booked as on a card, and kernels do nothing. `job/` runs inside a simulated
trial, and makes real scripts run there.
"""
