"""The learning tasks, from one class for each sample to one for each pixel, and their metrics."""
