# `make docs` builds the manual into site/. The hooks add the reference, and the files that pages link to outside docs/.
site_name: graphmill
strict: true
use_directory_urls: false  # So it also opens from the disk.
exclude_docs: hooks/
hooks: [docs/hooks/reference.py, docs/hooks/repository.py]
validation: {anchors: warn, unrecognized_links: warn, absolute_links: warn}

theme:
  name: material
  font: false  # It fetches nothing.
  features: [navigation.tabs, navigation.footer, content.code.copy]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 2
            show_root_heading: true
            show_source: false
            show_bases: false
            show_if_no_docstring: true
            separate_signature: true
            show_signature_annotations: true
            merge_init_into_class: true
            members_order: source

markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as GitHub's

# A page that is not listed here goes to the end of the guides.
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/database.md
      - tutorials/recommender.md
      - tutorials/knowledge-graph.md
      - tutorials/stream.md
      - tutorials/slow-cluster.md
  - Guides:
      - Bring data in: [import.md, databases.md, tables.md, graph-files.md, typed.md, interoperation.md]
      - Get the best answer: [train.md, recommend.md, completion.md, whole-graphs.md]
      - Train one model: [training.md, time.md, links.md, sampling.md, control-variates.md, kge.md]
      - Train on more: [larger-than-memory.md, precision.md, gpu.md, distributed.md, sharing.md]
      - In production: [stream.md, stream-tasks.md, serve.md, report.md, export.md]
      - Profile: [profile.md, profile-diagnosis.md]
      - Write your own: [python.md, own-models.md]
      - Move from another library: [from-graphbolt-and-pyg.md, dglke.md]
  - Reference: [reference.md, formats.md, limits.md, CHANGELOG.md]
  - benchmarks.md
  - Develop: [CONTRIBUTING.md, architecture.md, design.md]
