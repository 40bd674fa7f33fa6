# %% [markdown]
# # How do I get from event trees to HEPData with one file?
#
# `jet_width.yaml` measures the jet width in slices of jet pT. Pythia is the simulation, and half of
# Herwig is used as data. The response and the data are filled from trees. Each systematic fills the
# response again with other keys: an expression, or the other half of Herwig. A generator
# uncertainty from the events of the data themselves would be circular.

# %%
import subprocess
import sys
from pathlib import Path

import hepunfold as hu

config_path = Path(__file__).parent / "jet_width.yaml"
print(config_path.read_text())

# %% [markdown]
# In a shell this is `hepunfold run jet_width.yaml -o .`. Input paths are relative to the YAML
# file, and `-o .` writes the outputs to the current directory. The exit status is 3 if a study
# fails.

# %%
subprocess.run([sys.executable, "-m", "hepunfold", "run", config_path, "-o", "."], check=True)

# %% [markdown]
# `jet_width/report.html` has the verdicts and every figure, and `jet_width/hepdata` is ready to
# upload. The result file opens in ROOT, and in Python with its covariance and posterior.

# %%
result = hu.load("jet_width/unfolded.root")
for label, pt_slice in result.slices().items():
    print(label, pt_slice.values.round(2), "+-", pt_slice.errors.round(2))
print(result.settings["provenance"]["inputs"])
