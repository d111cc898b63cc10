"""From a source, through sampling and splitting, to an HDF5 dataset."""
