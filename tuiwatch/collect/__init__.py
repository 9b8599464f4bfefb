"""Builds frames from NVML, the host and the hooks' sockets."""
