"""What outlives a job, and how it is read back."""
