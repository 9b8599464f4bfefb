"""`report` and `compare` sum up recordings, last states and nccl-tests logs, and `jobs` lists the last states."""
