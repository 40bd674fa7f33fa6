title: Leading top quark pT, from inputs in TRExFitter's layout
response:
  migration: inputs.root:nominal/leadingTop_pt_migration
  truth: inputs.root:nominal/leadingTop_pt_signal_truth
  acceptance: inputs.root:nominal/acceptance
data: inputs.root:nominal/leadingTop_pt_data
background:
  multijet: inputs.root:nominal/leadingTop_pt_bkg_Multijet
systematics:
  # The * matches each directory except the nominal one. Names in _1up and _1down are paired.
  modeling:
    response:
      migration: inputs.root:*/leadingTop_pt_migration
      truth: inputs.root:*/leadingTop_pt_signal_truth
    background: inputs.root:*/leadingTop_pt_bkg_Multijet
  multijet rate: {scale: {multijet: 10%}}
method: [profile, ibu]
studies: [closure, refolding, compare]
predictions: {Simulation: simulation}
result:
  luminosity: {value: 36.1, uncertainty: 2.1%}
  density: true
  quantity: DSIG/DPT
  units: fb/GeV
outputs:
  result: top_pt/unfolded.root
  report: top_pt/report.html
  hepdata: top_pt/hepdata
