"""Pure functions from a frame and a width to styled rows or JSON."""
