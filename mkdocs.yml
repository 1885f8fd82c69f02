site_name: instep
site_dir: build/site
use_directory_urls: false  # So that the site also opens from the disk.
exclude_docs: "*.py"
hooks: [docs/hooks.py]
extra_css: [site.css]
extra: {generator: false}

theme:
  name: material
  font: false  # The site loads nothing from elsewhere.
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]

nav:
  - Home: index.md
  - Start: start.md
  - Guides:
      - train.md
      - trainers.md
      - prepare-and-predict.md
      - active-learning.md
      - federated-learning.md
      - sites.md
      - run.md
      - troubleshoot.md
  - Reference:
      - reference/instep.md
      - reference/active.md
      - reference/federated.md
      - reference/flower.md
      - reference/transformers.md
      - reference/cpp.md
      - formats.md
  - Background:
      - architecture.md
      - benchmarks.md

validation:
  omitted_files: warn
  anchors: warn

markdown_extensions:
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false  # The source is only read, so instep need not be built.
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            line_length: 90
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_root_toc_entry: false
            show_source: false
