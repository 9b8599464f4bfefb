"""This package notes how the job ends: by an error, an exit or a signal."""
