# %% [markdown]
# # Can a classifier replace the likelihood?
#
# Five observables depend on two parameters, alpha and beta, through a simulator (the example of
# arXiv:1506.02169). We learn the likelihood ratio from simulated events alone, fit 500 observed
# events with it, and compare with the exact likelihood, which is known for this simulator.

# %%
import numpy as np

import hepunfold as hu
from hepunfold import ratios

rng = np.random.default_rng(0)
mixing_matrix = np.eye(5) + rng.normal(0, 0.3, (5, 5))


def simulate_events(size, alpha, beta):
    bimodal = np.where(rng.random(size) < 0.5, rng.normal(-2, 1, size), rng.normal(2, 0.5, size))
    latent = [rng.normal(alpha, 1, size), rng.normal(beta, 3, size), bimodal]
    return (mixing_matrix @ [*latent, rng.exponential(1 / 3, size), rng.exponential(2, size)]).T


# %% [markdown]
# Each training event is simulated at different parameter values. The reference is any fixed sample
# whose support includes that of the training events.

# %%
size = 100_000
theta = {"alpha": rng.uniform(-3, 3, size), "beta": rng.uniform(-3, 3, size)}
x = simulate_events(size, **theta)
model = ratios.ParameterizedRatio().fit(x, theta, simulate_events(size, 0, 0))

observed = simulate_events(500, 1, -1)
fit = model.mle(observed)
print(fit)
print("68% intervals:", np.transpose(fit.interval()))

# %% [markdown]
# The exact estimate is the mean of the first two latent variables, and its contours are ellipses.

# %%
exact_values = np.linalg.solve(mixing_matrix, observed.T)[:2].mean(1)
sigma = np.array([1, 3]) / np.sqrt(500)
print("learned minus exact, in sigma:", (fit.values - exact_values) / sigma)

contour_plot = hu.plot.ratios.contours({"Learned": fit})
[ax] = contour_plot.axes
angles = np.linspace(0, 2 * np.pi, 100)
unit_circle = np.column_stack([np.cos(angles), np.sin(angles)])
ax.plot(*exact_values, "k+", label="Exact")
for deviance in (2.296, 6.18):  # the chi-square quantiles at 68.3% and 95.4%, for two parameters
    ellipse = exact_values + np.sqrt(deviance) * sigma * unit_circle
    ax.plot(*ellipse.T, "k", linewidth=0.6)
ax.plot(1, -1, "r*", label="True value")
ax.legend(frameon=False, loc="upper center", ncols=3)
contour_plot.save("contours.png")

# %% [markdown]
# ## Checks without the exact likelihood
#
# The fit must not depend on the reference. Here the second one is the training sample itself.
# On new events, the ratio must also predict the fraction of each sample at each score.

# %%
second_model = ratios.ParameterizedRatio().fit(x, theta, x)
fits = {"Reference at (0, 0)": fit, "Reference over all values": second_model.mle(observed)}
scans = ratios.reference_independence(fits, "alpha")
print(scans)
hu.plot.ratios.references(scans).save("references.png")

samples = simulate_events(20_000, 1, -1), simulate_events(20_000, 0, 0)
curve = ratios.calibration_curve(*(model.log_ratio(sample, [1, -1]) for sample in samples))
print(curve)
hu.plot.ratios.calibration(curve).save("calibration.png")
