"""The correction for the simulated shape inside truth bins and beyond their range."""
