site_name: EnvTrainer
site_description: Train language models from one recipe, on any engine and any number of devices.
strict: true
use_directory_urls: false  # so that the site also opens from a folder
extra_css: [site.css]
hooks: [scripts/site_hooks.py]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

nav:
  - Home: index.md
  - guides/install.md
  - Tutorials:
      - tutorials/pretrain.md
      - tutorials/fine-tune.md
      - tutorials/reward-function.md
      - tutorials/backend.md
  - Fine-tuning:
      - guides/sft.md
      - guides/lora.md
      - guides/dpo.md
      - guides/kto.md
      - guides/reward.md
      - guides/grpo.md
      - guides/agents.md
      - guides/distill.md
      - guides/images.md
      - guides/classify.md
  - Pretraining:
      - guides/data.md
      - guides/corpora.md
      - guides/pretraining.md
      - guides/optimizers.md
      - guides/own-model.md
  - Running:
      - guides/engines.md
      - guides/experts.md
      - guides/speed.md
      - guides/one-card.md
      - guides/checkpoints.md
      - guides/history.md
      - guides/exact.md
      - guides/clusters.md
      - guides/buckets.md
      - guides/elastic.md
  - Evaluating and serving:
      - guides/watching.md
      - guides/benchmarks.md
      - guides/export.md
  - Coming from other tools:
      - guides/convert.md
      - guides/flagai.md
      - guides/python.md
  - Extending:
      - guides/plugins.md
      - guides/callbacks.md
      - guides/tasks.md
      - guides/backends.md
  - Reference:
      - reference/recipe.md
      - reference/defaults.md
      - reference/cli.md
      - reference/api.md
      - reference/examples.md
      - reference/models.md
      - reference/formats.md
      - reference/glossary.md
      - results.md
      - tested.md
      - CHANGELOG.md
  - Design notes:
      - design/architecture.md
      - design/one-step.md
      - design/exact.md
      - design/generation.md
      - design/nodes.md
      - CONTRIBUTING.md
