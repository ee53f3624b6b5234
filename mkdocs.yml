site_name: anymlp
site_description: Fast multi-layer perceptrons from one set of Array API formulas
use_directory_urls: false  # so that site/index.html can be read without a server
theme:
  name: readthedocs
  highlightjs: false  # it would come from another host; Pygments colours the code instead
  navigation_depth: 3
extra_css: [site.css, pygments.css]
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /examples/
watch: [anymlp, examples, README.md, CHANGELOG.md, CONTRIBUTING.md]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guide: guide.md
  - Layers: layers.md
  - The mathematics: mathematics.md
  - Coming from scikit-learn: sklearn.md
  - Tables: tables.md
  - Derivatives: derivatives.md
  - Function fitting: approximation.md
  - Differential equations: equations.md
  - PyTorch: pytorch.md
  - Files: files.md
  - Export: export.md
  - Large data: scale.md
  - GPU: gpu.md
  - Performance: performance.md
  - API reference:
      - Networks: api/networks.md
      - Layers, activations and losses: api/formulas.md
      - Solvers and schedules: api/solvers.md
      - Function fitting: api/approximation.md
      - Differential equations: api/equations.md
      - scikit-learn estimators: api/sklearn.md
      - Table estimators: api/tables.md
      - PyTorch module: api/torch.md
      - Errors and warnings: api/errors.md
  - Development:
      - Architecture: architecture.md
      - Extending: extending.md
      - Contributing: contributing.md
      - Changelog: changelog.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            extensions: [docs/hooks.py:SharedText]
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 80
            show_bases: false
            show_root_heading: true
            show_source: false
