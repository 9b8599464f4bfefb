"""`tuiwatch run` puts this folder on the job's PYTHONPATH, so it must hold no module but `sitecustomize`."""
