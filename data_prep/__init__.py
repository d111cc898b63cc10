"""Converting a source of samples into an HDF5 dataset, by sampling, splitting and partitioning."""
