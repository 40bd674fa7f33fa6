# %% [markdown]
# # How much signal is there in ten dimensions?
#
# The data are a mixture of a signal and two backgrounds that overlap in every observable. One
# classifier of the three components gives the likelihood for any fractions (arXiv:1506.02169).

# %%
import matplotlib.pyplot as plt
import numpy as np

import hepunfold as hu
from hepunfold import ratios

rng = np.random.default_rng(0)
distance = np.abs(np.subtract.outer(range(10), range(10)))
shapes = {  # mean, width and correlation of neighboring observables
    "signal": (np.full(10, 0.5), 0.8, 0.5),
    "first background": (np.zeros(10), 1.0, 0.2),
    "second background": (0.3 * (-1) ** np.arange(10), 1.2, -0.3),
}


def simulate_component(name, size):
    mean, width, correlation = shapes[name]
    events = rng.multivariate_normal(mean, width**2 * correlation**distance, size)
    events[:, list(shapes).index(name)] += rng.choice([-1, 1], size)
    return events


def simulate_experiment(fractions, size=5000):
    counts = rng.multinomial(size, fractions)
    return np.concatenate([*map(simulate_component, shapes, counts, strict=True)])


mixture = ratios.MixtureRatio().fit({name: simulate_component(name, 100_000) for name in shapes})

# %% [markdown]
# ## One experiment

# %%
true_fractions = [0.05, 0.285, 0.665]
fit = mixture.mle(simulate_experiment(true_fractions))
print(fit)

figure, (contour_ax, histogram_ax) = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
hu.plot.ratios.contours(fit, "signal", "first background", ax=contour_ax)
contour_ax.plot(*true_fractions[:2], "r*", label="True value")
contour_ax.legend(frameon=False, loc="upper center", ncols=4, columnspacing=1)

# %% [markdown]
# ## Many experiments
#
# No retraining is needed. The standard deviation of the fitted fractions equals the error from
# the data. The error from the training is the same shift in every experiment.

# %%
signal_fractions = [mixture.mle(simulate_experiment(true_fractions)).values[0] for _ in range(200)]
print(f"mean {np.mean(signal_fractions):.4f}, standard deviation {np.std(signal_fractions):.4f}")
print(f"error from the data {fit.data_errors[0]:.4f}")
histogram_ax.hist(signal_fractions, 15, histtype="step")
histogram_ax.axvline(true_fractions[0], color="r")
histogram_ax.set(xlabel="Fitted fraction of signal", ylabel="Experiments")
figure.savefig("mixture.png")

# %% [markdown]
# ## Is a small signal significant?
#
# The test profiles the backgrounds' fractions, and takes its p-value from toys without signal.

# %%
test = mixture.mle(simulate_experiment([0.002, 0.3, 0.698])).test({"signal": 0}, toys=300)
print(test, f"{test.significance:.1f} sigma")
