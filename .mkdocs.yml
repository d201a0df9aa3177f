site_name: Gradwright
site_description: Five focused packages that extend PyTorch autograd
use_directory_urls: false

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

validation:
  anchors: warn
  omitted_files: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths:
            - packages/bridge/src
            - packages/engine/src
            - packages/jacobian/src
            - packages/modules/src
            - packages/safe/src
          options:
            docstring_options: { warn_missing_types: false }
            filters: ["!^_"]
            merge_init_into_class: true
            separate_signature: true
            show_root_toc_entry: false
            show_source: false

nav:
  - Overview: index.md
  - Jacobian: [jacobian.md, linearize.md, attribution.md, aggregators.md, training.md, distributed.md]
  - Bridge: [bridge.md, solvers.md, casadi.md]
  - Modules: [modules.md, rules.md]
  - Safe:
      - Gradients and derivatives: safe.md
      - calculus.md
      - troubleshooting.md
  - Engine:
      - Native passes and plans: engine.md
  - Moving from:
      - TorchJD: migrating/torchjd.md
      - AnalogVNN: migrating/analogvnn.md
      - leap-c: migrating/leap-c.md
      - diffinytrace: migrating/diffinytrace.md
  - Project: [benchmarks.md, limits.md, changelog.md, architecture.md, development.md]
  - API reference:
      - reference/jacobian.md
      - reference/bridge.md
      - reference/modules.md
      - reference/safe.md
      - reference/engine.md
