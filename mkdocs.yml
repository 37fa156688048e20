site_name: xploss
site_description: Fast, accurate loss functions for any array library
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Which loss?: which-loss.md
  - Conventions: conventions.md
  - Frameworks:
      - numpy.md
      - torch.md
      - torch-drop-ins.md
      - jax.md
      - gpu.md
      - platforms.md
      - distributed.md
      - boosting.md
      - keras-and-scikit-learn.md
      - porting.md
  - Kinds of loss:
      - fuse-head.md
      - large.md
      - pairs.md
      - segmentation.md
      - ordered.md
      - distributions.md
      - sums.md
  - Your own loss:
      - own-loss.md
      - declaring.md
      - checking.md
  - Reference:
      - gallery.md
      - api.md
      - accuracy.md
      - benchmarks.md
  - Development:
      - contributing.md
      - architecture.md

hooks: [tools/docs_site.py]

plugins:
  - search

markdown_extensions:
  - admonition
  - tables
  - toc: { permalink: true }
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.superfences

validation:
  omitted_files: warn
  anchors: warn
