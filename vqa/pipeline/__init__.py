"""Stage one: find and decode images, run the backbone, fan out on Dask."""
