"""This machine's own GPU, with a simulated machine's interface."""

import os

# Read before the tests clear it.
_CHOSEN = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]


class RealGpu:
    is_real = True

    def env(self, *, cuda=False):
        return {**os.environ, "CUDA_VISIBLE_DEVICES": _CHOSEN} if cuda else dict(os.environ)
