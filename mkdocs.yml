site_name: dcq-dask
site_dir: build/site
strict: true
use_directory_urls: false  # The site then opens from the file system.

theme:
  name: material
  font: false  # No page loads anything from another host.
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - mkdocs-click
  - pymdownx.superfences
  - attr_list
  - toc:
      permalink: true
      toc_depth: 4

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            extensions: [workflows/manual/griffe_options.py]
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - index.md
      - concepts.md
      - how-to-choose.md
      - other-packages.md
  - Tutorials:
      - tutorials/climate.md
      - tutorials/single-cell.md
      - tutorials/portfolio.md
  - Guides:
      - inputs.md
      - preprocessing.md
      - selection.md
      - inference.md
      - using.md
      - outputs.md
      - groups.md
      - factors.md
      - clusters.md
      - scaling.md
  - Performance:
      - performance/speed.md
      - performance/accuracy.md
  - Reference:
      - reference/functions.md
      - reference/options.md
      - reference/results.md
      - reference/estimators.md
      - reference/datasets.md
      - reference/command-line.md
      - store.md
  - Internals:
      - method.md
      - architecture.md
