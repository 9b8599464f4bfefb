"""The model as versioned JSON, for sockets and files."""
