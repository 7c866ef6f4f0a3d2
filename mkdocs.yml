site_name: kinoloom
strict: true
use_directory_urls: false # The built site also works when opened from disk.
theme:
  name: readthedocs
  highlightjs: false # It would load a script from another site.
hooks: [docs/site_files.py] # Paths below are relative to the repository.
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: README.md
  - Guides:
      - docs/guides/installing.md
      - docs/guides/first-run.md
      - docs/guides/your-dataset.md
      - docs/guides/fine-tuning.md
      - docs/guides/policies.md
      - docs/guides/ros.md
      - docs/guides/procedure-cloning.md
      - docs/guides/clusters.md
      - docs/guides/object-storage.md
      - docs/guides/many-machines.md
      - docs/guides/extending.md
      - docs/guides/coming-from.md
  - Training reference:
      - docs/reference/commands.md
      - docs/reference/configuration.md
      - docs/reference/preview.md
      - docs/reference/training.md
      - docs/reference/judging.md
      - docs/reference/distributed.md
      - docs/reference/wan.md
      - docs/reference/policies.md
      - docs/reference/simulators.md
  - Data reference:
      - docs/reference/datasets.md
      - docs/reference/sampling.md
      - docs/reference/check-view-convert.md
      - docs/reference/editing-in-the-viewer.md
      - docs/reference/curating.md
      - docs/reference/statistics.md
      - docs/reference/catalogue.md
      - docs/reference/formats.md
      - docs/reference/video-datasets.md
      - docs/reference/ros.md
      - docs/reference/rlbench.md
      - docs/reference/libero.md
      - docs/reference/decoding.md
  - Packages:
      - docs/reference/architecture.md
      - docs/reference/api.md
      - crates/fastdecode/README.md
      - packages/norm-stats/README.md
      - packages/runtime/README.md
      - packages/envs/README.md
      - packages/data-io/README.md
      - packages/models/README.md
      - packages/train/README.md
  - The project:
      - docs/reference/compatibility.md
      - docs/reference/benchmarks.md
      - CHANGELOG.md
      - CONTRIBUTING.md
      - docs/reference/credits.md
