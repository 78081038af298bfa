site_name: robustune
site_dir: build/manual
strict: true
theme: readthedocs
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            filters: ["!^_"]
            docstring_options: {warnings: false}
nav:
  - index.md
  - choosing.md
  - Describing:
      - plants.md
      - policies-and-costs.md
      - local-policies.md
      - problems.md
      - requirements.md
      - noise.md
      - continuous.md
  - Designing:
      - tuning.md
      - linear.md
      - shooting.md
      - ddp.md
      - mpc.md
      - global-optimisation.md
      - growing-policies.md
      - opponents.md
      - simpler-policies.md
      - policy-gradients.md
      - inverse-optimal-control.md
  - Checking and delivering:
      - analysis.md
      - convergence.md
      - basins.md
      - plots-and-reports.md
      - saving-and-export.md
  - Background:
      - executors.md
      - benchmarks.md
      - timings.md
      - architecture.md
      - paper.md
  - reference.md
