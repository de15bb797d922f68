"""What `arrowpack run` does. It puts this folder on `PYTHONPATH`, for its `sitecustomize`."""
