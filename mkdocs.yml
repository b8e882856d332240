site_name: torchrl_wpo
strict: true
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            # A class's docstring describes its constructor's arguments.
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - swapping.md
      - learners.md
      - research.md
      - environments.md
      - networks.md
      - policies.md
      - discrete.md
      - goals.md
      - agents.md
      - mdps.md
      - gpus.md
      - scaling.md
      - comparing.md
      - troubleshooting.md
  - Topics:
      - training.md
      - evaluation.md
      - python.md
      - runs.md
      - losses.md
      - method.md
      - benchmarks.md
  - Reference:
      - api.md
      - config.md
      - equations.md
