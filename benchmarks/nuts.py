"""The posterior of an unfolding problem by NumPyro's NUTS, independent of hepunfold."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_value

jax.config.update("jax_enable_x64", True)


def compile_sampler(case, prior_shapes=1.0, prior_scales=np.inf, draw_count=8000):
    """Return a function that samples the truth for one dataset.

    The prior is a gamma distribution in each bin. The defaults make it flat.
    """
    matrix, shifts = case.matrix, np.array(case.relative_shifts)
    initial_yields = case.compute_wide_prior_means()
    background = 0.0 if case.background is None else case.background
    migration_probabilities = matrix / matrix.sum(0)

    def define_model(measured):
        flat_prior = dist.ImproperUniform(dist.constraints.positive, (), initial_yields.shape)
        yields = numpyro.sample("y", flat_prior)
        signal_factors = jnp.ones(len(matrix))
        if len(shifts):
            theta = numpyro.sample("theta", dist.Normal().expand(shifts.shape[:1]))
            signal_factors = jnp.exp(theta @ np.log1p(shifts))
        log_prior = (prior_shapes - 1) * jnp.log(yields) - yields / prior_scales
        numpyro.factor("prior", jnp.sum(log_prior))
        truth = numpyro.deterministic("truth", yields / (signal_factors @ migration_probabilities))
        expected = signal_factors * (matrix @ truth) + background
        numpyro.factor("data", jnp.sum(measured * jnp.log(expected) - expected))

    initial_values = init_to_value(values={"y": initial_yields, "theta": np.zeros(len(shifts))})
    kernel = NUTS(define_model, dense_mass=True, init_strategy=initial_values)

    @jax.jit  # MCMC.run alone would compile its loop again on every call
    def run_chain(key, measured):
        mcmc = MCMC(kernel, num_warmup=1000, num_samples=draw_count, progress_bar=False)
        mcmc.run(key, measured)
        return mcmc.get_samples()["truth"]

    compiled_chain = run_chain.lower(jax.random.key(0), jnp.zeros(len(matrix))).compile()

    def sample_truth(measured, seed=0):
        return np.asarray(compiled_chain(jax.random.key(seed), jnp.asarray(measured, dtype=float)))

    return sample_truth


def time_effective_sample(sample_truth, measured):
    """Return the seconds of one compiled chain, divided by the smallest ESS of any bin."""
    start = time.perf_counter()
    truth = sample_truth(measured, seed=1)
    return (time.perf_counter() - start) / effective_sample_size(truth[None]).min()
