# %% [markdown]
# # What does each method report when the detector cannot resolve two bins?
#
# This is figure 1 of the paper "Neural Posterior Unfolding". Two truth bins hold 50,000 events
# each. One detector measures them well, and the other puts every event in either bin at random.

# %%
import matplotlib.pyplot as plt
import numpy as np

import hepunfold as hu

truth = np.array([50_000.0, 50_000.0])
detectors = {
    "Well measured": np.array([[0.8, 0.2], [0.2, 0.8]]),
    "Degenerate": np.array([[0.5, 0.5], [0.5, 0.5]]),
}
rng = np.random.default_rng(1)

# %% [markdown]
# NPU and FBU give samples of the posterior, here under the paper's flat prior. The profile fit
# gives a contour. IBU gives one spectrum, so its distribution comes from bootstraps of the data.

# %%
results_by_detector = {}
for name, matrix in detectors.items():
    response = hu.Response.from_matrix(matrix, truth=truth)
    data = rng.poisson(matrix @ truth)
    fit = hu.Unfolder(response, "profile").unfold(data)
    samples_by_method = {
        "NPU": hu.Unfolder(response, "npu", prior="flat").unfold(data).samples,
        "FBU": hu.Unfolder(response, "fbu", prior="flat", seed=1).unfold(data).samples,
        "IBU, bootstrapped": hu.Unfolder(response, "ibu", iterations=10)
        .unfold_many(rng.poisson(data, (2000, 2)))
        .values,
    }
    results_by_detector[name] = samples_by_method, fit.contour(0, 1, level=0.95)

    print(f"{name}: the first bin, and its central 68% interval")
    for method, samples in samples_by_method.items():
        lower, upper = np.quantile(samples[:, 0], [0.16, 0.84])
        print(f"  {method:<18} {samples[:, 0].mean():7.0f}  [{lower:.0f}, {upper:.0f}]")
    lower, upper = fit.interval()
    print(f"  {'Profile':<18} {fit.values[0]:7.0f}  [{lower[0]:.0f}, {upper[0]:.0f}]")

# %% [markdown]
# The upper row shows the two bins. The lower row shows their difference and their sum, which
# resolves the narrow posterior of the degenerate detector.

# %%
views = {
    ("$t_0$", "$t_1$"): np.eye(2),
    ("$t_0 - t_1$", "$t_0 + t_1$"): np.array([[1, 1], [-1, 1]]),
}
figure, axes = plt.subplots(2, 2, figsize=(9, 8), layout="constrained")
for column, name in zip(axes.T, detectors, strict=True):
    samples_by_method, contour = results_by_detector[name]
    column[0].set_title(name)
    for ax, ((xlabel, ylabel), transformation) in zip(column, views.items(), strict=True):
        for color, method in zip(["C1", "C2", "C0"], samples_by_method, strict=True):
            points = samples_by_method[method][:500] @ transformation
            ax.plot(*points.T, ".", color=color, markersize=3, label=method)
        ax.plot(*(contour @ transformation).T, color="black", linewidth=0.8, label="Profile, 95%")
        ax.plot(*(truth @ transformation), "*", color="C3", markersize=12, label="Truth")
        ax.set(xlabel=xlabel, ylabel=ylabel)
        ax.locator_params(nbins=5)
figure.legend(*ax.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
figure.savefig("two_bins.png", dpi=120)

# %% [markdown]
# With the first detector all four agree. With the degenerate one the data constrain only the sum.
# NPU, FBU and the profile contour span every split of that sum. IBU keeps the ratio of its prior,
# so all its bootstraps have the difference zero: its error bar is small, and omits the
# degeneracy.
