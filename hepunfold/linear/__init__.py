"""Linear systems, regularization and error propagation for the classical methods."""
