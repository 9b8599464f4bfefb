"""Stores a model's weights as quantisation would, in layers that allocate what its kernels do."""
