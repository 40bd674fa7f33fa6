"""Sampling of the posterior.

1. `expectation_propagation` fits a Gaussian to the posterior.
2. `transport` turns it into a map from standard normal latent variables to the parameters.
   `nuisance_proposal` and `smooth_prior` extend that map with mixtures.
3. `importance` weights and resamples its draws, and falls back to `smc` if the weights degenerate.
4. `density` gives the mode and the marginal density of the spectrum.
"""
