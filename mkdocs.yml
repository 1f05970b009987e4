site_name: stateful_dataloader
strict: true
use_directory_urls: false  # so that the built site can be opened from disk

nav:
  - Start: index.md
  - Guides:
      - checkpointing.md
      - libraries.md
      - torchdata.md
      - streams.md
      - pretraining.md
      - bottlenecks.md
  - guarantees.md
  - Reference:
      - reference.md
      - loops.md
      - randomness.md
      - workers.md
      - compatibility.md
  - troubleshooting.md
  - figures.md
  - internals.md

theme:
  name: material
  font: false  # which would be fetched from another site
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 4

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
