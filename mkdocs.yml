site_name: xploss
site_description: Fast, accurate loss functions for any array library
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

nav:
  - Home: index.md
  - Which loss?: which-loss.md
  - Gallery: gallery.md
  - Conventions: conventions.md
  - Adding losses: sums.md
  - Frameworks:
      - numpy.md
      - torch.md
      - torch-drop-ins.md
      - jax.md
      - gpu.md
      - distributed.md
  - Uses:
      - large.md
      - finetune.md
      - pairs.md
      - ordered.md
      - distributions.md
      - segmentation.md
      - unet.md
      - boosting.md
      - keras-and-scikit-learn.md
      - scipy.md
      - porting.md
  - Your own loss:
      - own-loss.md
      - declaring.md
      - checking.md
  - Reference:
      - api.md
      - accuracy.md
      - benchmarks.md
      - architecture.md

hooks: [tools/docs_site.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_bases: false
            show_root_heading: true
            show_source: false
            separate_signature: true

markdown_extensions:
  - admonition
  - tables
  - toc: { permalink: true }
  - pymdownx.arithmatex: { generic: true }
  - pymdownx.superfences

validation:
  omitted_files: warn
  anchors: warn
