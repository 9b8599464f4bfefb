"""GPU-hours by user."""
