site_name: tlx_optim
site_description: One optimizer API for PyTorch, TensorFlow, JAX, MLX, PaddlePaddle, MindSpore and Jittor
# Plain .html files, so that site/index.html opens with no server.
use_directory_urls: false

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

exclude_docs: /scripts/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight
  - pymdownx.superfences

hooks: [docs/scripts/changelog_hook.py]

nav:
  - Home: index.md
  - Installing: install.md
  - Tutorial: tutorial.md
  - How-to:
      - finetuning.md
      - memory.md
      - torch.md
      - migration.md
  - Building a recipe:
      - optimizers.md
      - schedules.md
      - clipping.md
      - groups.md
      - config.md
      - recipes.md
      - gpt.md
  - Moving between frameworks:
      - porting.md
      - mappings.md
      - probe.md
      - ports.md
      - layers.md
      - checkpoints.md
      - files.md
      - conventions.md
      - cli.md
  - Speed and scale:
      - performance.md
      - gpu.md
      - scaling-up.md
      - compiled.md
      - distributed.md
      - trainers.md
  - Frameworks:
      - jax.md
      - mlx.md
      - jittor.md
  - Internals:
      - extending.md
      - architecture.md
      - workarounds.md
  - Reference:
      - reference/optimizers.md
      - reference/schedules.md
      - reference/clipping.md
      - reference/checkpoints.md
      - reference/interop.md
      - reference/torch.md
      - reference/extending.md
      - reference/testing.md
  - Changelog: changelog.md
