site_name: ulr-array
site_dir: build/site
strict: true
use_directory_urls: false # so that it also opens from the disk
exclude_docs: site_hooks.py
hooks: [docs/site_hooks.py]
validation:
  anchors: warn
  omitted_files: warn
not_in_nav: examples/*
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy, search.highlight]
markdown_extensions: [tables, pymdownx.superfences, { toc: { permalink: true } }]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., reference]
          options:
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            filters: ["!^_"]
nav:
  - Home: index.md
  - quick-start.md
  - when-it-helps.md
  - Using it:
      - torch.md
      - jax.md
      - many-gpus.md
      - sklearn.md
      - training.md
      - random-features.md
      - oracle.md
  - How it works:
      - objective.md
      - losses.md
      - self-tuning.md
      - moments.md
      - precision.md
      - mathematics.md
  - Evidence:
      - benchmarks.md
      - validation.md
      - backends.md
  - Reference:
      - api.md
      - files.md
      - architecture.md
