"""Running a plan on the partitions of a Dask frame."""
