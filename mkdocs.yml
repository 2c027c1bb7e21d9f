# `make docs` builds the site into build/site. It imports cubind, for the commands' help.
site_name: cubind
site_description: GPU kernels, compiled at run time, as first-class ops
site_dir: build/site
use_directory_urls: false # So the site also works from a folder.
exclude_docs: "*.py"
hooks: [docs/hooks.py]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            show_root_heading: true
            allow_inspection: false # The extension is read from its stub.
            show_source: false
            show_overloads: false
            show_bases: false
            show_if_no_docstring: true
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: { warn_missing_types: false, returns_multiple_items: false, returns_named_value: false }

nav:
  - index.md
  - Getting started:
      - getting-started/installing.md
      - getting-started/tutorial.md
  - Guides:
      - Whole models:
          - guides/transformers.md
          - guides/flax.md
          - guides/diffusers.md
      - Your own kernels:
          - guides/from-torch.md
          - guides/writing-ops.md
          - guides/other-kernels.md
          - guides/cutedsl.md
          - guides/migrating.md
      - Calling ops:
          - guides/jax.md
          - guides/pytorch.md
          - guides/cpp.md
          - guides/plans.md
      - Attention:
          - guides/attention.md
          - guides/attention-functions.md
          - guides/paged-attention.md
          - guides/gather-attention.md
          - guides/ring-attention.md
      - guides/fp8.md
      - MXFP8:
          - guides/mxfp8.md
          - guides/mxfp8-fused.md
          - guides/mxfp8-matmul.md
      - guides/experts.md
      - guides/debugging.md
      - guides/emulator.md
      - guides/troubleshooting.md
      - guides/tuning.md
      - guides/deploying.md
      - Skill for coding agents:
          - agent-skills/cubind/SKILL.md
          - agent-skills/cubind/references/by-hand.md
          - agent-skills/cubind/references/contracts.md
          - agent-skills/cubind/references/kernel-kinds.md
  - Reference:
      - reference/ops.md
      - reference/architectures.md
      - reference/python-ops.md
      - reference/python-attention.md
      - reference/python-fp8.md
      - reference/python-mxfp8.md
      - reference/python-experts.md
      - reference/python-tools.md
      - reference/command-line.md
      - reference/settings.md
      - reference/limits.md
      - performance.md
      - interface.md
      - CHANGELOG.md
  - Internals:
      - CONTRIBUTING.md
      - internals/architecture.md
      - internals/adding-an-op.md
      - internals/attention-kernels.md
      - internals/functions.md
      - internals/paged-kernels.md
      - internals/gather-kernels.md
      - internals/ring.md
      - internals/products.md
      - internals/mxfp8-kernels.md
      - internals/experts.md
      - internals/recording.md
      - internals/emulator.md
      - internals/tools.md
      - internals/formats.md
      - internals/measuring.md
      - internals/testing.md
