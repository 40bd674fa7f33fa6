title: Jet width in slices of jet pT, Z+jets at 14 TeV
binning:
  pt: {edges: [200, 250, 350, 700], label: "Jet $p_T$ [GeV]"}
  width:
    label: Jet width
    slices:
      - [0, 0.02, 0.04, 0.07, 0.11, 0.25]
      - [0, 0.02, 0.04, 0.07, 0.11, 0.25]
      - [0, 0.02, 0.05, 0.1, 0.25]
response:
  files: data/pythia.root:jets
  measured: [reco_pt, reco_width]
  truth: [gen_pt, gen_width]
  measured_cut: reco_pass
  truth_cut: gen_pass
# One hemisphere of Herwig is the data, and the other is the second simulation.
data: {files: data/herwig.root:jets, values: [reco_pt, reco_width], cut: reco_pass and gen_eta > 0}
systematics:
  jet energy scale:
    response:
      up: {measured: [1.01 * reco_pt, reco_width]}
      down: {measured: [0.99 * reco_pt, reco_width]}
  angular scale: {response: {measured: [reco_pt, 1.01 * reco_width]}}
  generator: {response: {files: data/herwig.root:jets, cut: gen_eta <= 0}}
method:
  npu:
  ibu: {iterations: 10}
studies: [closure, refolding, bottom_line, compare]
predictions:
  Pythia: simulation
  Herwig: {files: data/herwig.root:jets, values: [gen_pt, gen_width], cut: gen_pass and gen_eta > 0}
result: {normalize_per: pt, density: true}
outputs:
  result: jet_width/unfolded.root
  plot: jet_width/spectrum.pdf
  report: jet_width/report.html
  hepdata: jet_width/hepdata
