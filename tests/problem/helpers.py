"""A two-bin problem for the tests of the input readers."""

import numpy as np

COUNTS = np.array([[601, 100], [200, 703]])
TRUTH = np.array([1000, 1600])
FAKES = np.array([300, 100])
PROBABILITIES = COUNTS / TRUTH
DATA = np.array([900, 1101])
