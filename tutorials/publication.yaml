title: Double-differential cross section of the leading jet in Z+jets events
experiment: Tutorial Preliminary, 101 fb^{-1} (14 TeV)
binning:
  pt: {edges: [200, 250, 350, 700], label: "Jet $p_T$ [GeV]"}
  width: {edges: [0, 0.02, 0.05, 0.1, 0.25], label: Jet width}
channels:
  run2017:
    response: &signal
      files: ntuples/pythia_2017.root:jets
      measured: [reco_pt, reco_width]
      truth: [gen_pt, gen_width]
      measured_cut: reco_pass
      truth_cut: gen_pass
    data: &data {files: ntuples/data_2017.root:jets, values: [reco_pt, reco_width], cut: b_count == 0}
    background:
      top: &top {<<: *data, files: ntuples/top.root:jets, weight: 41.5 * weight}
    systematics: &variations
      jet energy scale:
        response:
          up: {measured: [1.01 * reco_pt, reco_width]}
          down: {measured: [0.99 * reco_pt, reco_width]}
      scales: {combine: envelope, response: {weight: 'scale_weight[{0..5}]'}}
      pdf: {combine: replicas, response: {weight: 'pdf_weight[{0..49}]'}}
      generator: {response: {files: ntuples/herwig_2017.root:jets}}
  run2018:
    response: {<<: *signal, files: ntuples/pythia_2018.root:jets}
    data: {<<: *data, files: ntuples/data_2018.root:jets}
    background:
      top: {<<: *top, weight: 59.8 * weight}
    systematics:
      <<: *variations
      generator: {response: {files: ntuples/herwig_2018.root:jets}}
  b-tagged:  # a control region, in both periods
    data: {<<: *data, files: 'ntuples/data_*.root:jets', cut: b_count > 0}
    background:
      top: {<<: *top, weight: 101.3 * weight, cut: b_count > 0}
luminosity: {run2017: 41.5, run2018: 59.8}
free_rates: [top]
systematics:
  trigger: {scale: [1%, -2%]}
method: fbu
studies: [closure, refolding]
predictions:
  Herwig: {files: 'ntuples/truth.root:jets', values: [gen_pt, gen_width], cut: gen_pass}
result:
  luminosity: {value: 101.3, uncertainty: 1.5%}
  density: true
  units: fb / GeV
  keywords: {cmenergies: 14000}
outputs:
  result: publication/unfolded.root
  plot: publication/spectrum.pdf
  detector_level: publication/detector_level.pdf
  latex: publication/table.tex
  report: publication/report.html
  hepdata: publication/hepdata
