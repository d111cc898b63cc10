"""The learning tasks, classification and regression, and their metrics."""
