"""Runs inside the job. It needs only the standard library, and uses the job's own torch."""
