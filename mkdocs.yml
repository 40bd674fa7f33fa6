site_name: hepunfold
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn
markdown_extensions: [tables, toc]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warnings: false }
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            heading_level: 3
nav:
  - index.md
  - Inputs: [inputs.md, root-objects.md, events.md, binning.md, large-responses.md]
  - Unfolding: [methods.md, posterior.md, profile.md, classical.md, shape.md, uncertainties.md, derived.md, migrating.md]
  - Without bins: [ratios.md, omnifold.md]
  - Checks and outputs: [theory.md, studies.md, coverage.md, plots.md, outputs.md]
  - Reference: [command-line.md, progress.md, file-format.md, api.md, posterior-algorithms.md, performance.md, architecture.md]
