"""The kernels that the packed backend uses on a GPU. They are all in `kernels.py`."""
