"""The accountant and the noise of differential privacy, which nodes and server share."""
