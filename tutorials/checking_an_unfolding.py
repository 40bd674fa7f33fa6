# %% [markdown]
# # How do I validate an unfolding?
#
# We unfold the jet width with iterative Bayes. Pythia is the simulation and Herwig is the
# pseudo-data, so we can compare with the truth, which a real analysis cannot.

# %%
from pathlib import Path

import hist
import numpy as np
import uproot

import hepunfold as hu

edges = [0, 0.02, 0.04, 0.06, 0.09, 0.13, 0.18, 0.3]
width = hist.axis.Variable(edges, name="width", label="Jet width")


def read_response(file_name):
    jets = uproot.open(Path(__file__).parent / "data" / file_name)["jets"].arrays(library="np")
    reco, gen = (
        np.where(jets[f"{side}_pass"], jets[f"{side}_width"], np.nan) for side in ("reco", "gen")
    )
    return hu.Response.empty(width, width).fill(reco, gen)


pythia, herwig = read_response("pythia.root"), read_response("herwig.root")
data = herwig.measured
unfolder = hu.Unfolder(pythia, "ibu", iterations=1, bias_uncertainty=False)

# %% [markdown]
# By default the errors include the regularization bias. We turn that off to measure the bias with
# the studies. One iteration then gives small errors, and it passes the closure test. That test has
# little power: both halves of the simulation have the spectrum of the prior. The stress test uses
# other spectra.

# %%
print(hu.studies.closure(unfolder, data))
print(hu.studies.stress(unfolder, data))

# %% [markdown]
# The scan finds the iteration count with the smallest total error, among those whose bias is
# within the uncertainty.

# %%
scan = hu.studies.scan(unfolder, data)
print(scan)
scan.plot().save("scan.png")
unfolder = unfolder.replace(iterations=scan.recommended)

# %% [markdown]
# The remaining bias for a spectrum like the data's becomes an uncertainty.

# %%
non_closure = hu.studies.non_closure(unfolder, data)
result = hu.studies.with_uncertainty(unfolder.unfold(data), non_closure)
checks = [
    hu.studies.closure(unfolder, data),
    hu.studies.refolding(unfolder, data),
    hu.studies.bottom_line(unfolder, data),
    hu.studies.stress(unfolder, data),
    hu.studies.prior_dependence(unfolder, data),
    hu.studies.compare(unfolder, data, methods=["fbu", "profile"]),
]
for check in checks:
    print(f"{check.verdict}: {check.title}. {check.summary}")

# %% [markdown]
# These studies assume that the simulated response is correct. It also depends on variables that
# are not binned, such as the particles inside the jet. Closure on another generator tests that,
# and if it fails the analysis needs Herwig as a systematic named "generator".

# %%
herwig_closure = hu.studies.closure(unfolder, data, sample=herwig)
print(herwig_closure)

# %% [markdown]
# The report has every verdict at the top, then all figures and tables.

# %%
studies = {study.title: study for study in [*checks, scan, non_closure]}
hu.write_report(
    result.normalized().density(),
    "report.html",
    studies=studies | {"Herwig": herwig_closure},
    response=pythia,
    predictions={"Pythia": pythia.truth, "Herwig": herwig.truth},
    title="Jet width",
)
