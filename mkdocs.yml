site_name: fedpace
site_dir: build/site
# The pages then work from the disk, and load nothing from the network.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
markdown_extensions:
  - toc:
      permalink: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Tutorial:
      - tutorial/first-steps.md
      - tutorial/hospitals.md
  - concepts.md
  - glossary.md
  - How to:
      - how-to/prepare-data.md
      - how-to/own-data.md
      - how-to/many-users.md
      - how-to/own-model.md
      - how-to/own-algorithm.md
      - how-to/client-parts.md
      - how-to/objectives.md
      - how-to/studies.md
      - how-to/fleets.md
      - how-to/personal.md
      - how-to/privacy.md
      - how-to/secure-aggregation.md
      - how-to/predictions.md
      - how-to/python.md
      - how-to/clusters.md
      - how-to/containers.md
      - how-to/flower.md
      - how-to/gpu.md
  - Reference:
      - reference/commands.md
      - reference/keys.md
      - reference/api.md
      - reference/algorithms.md
      - reference/asynchronous.md
      - reference/selection.md
      - reference/models.md
      - reference/scores.md
      - reference/runs.md
      - reference/report.md
      - reference/data-sources.md
      - reference/columns.md
      - reference/data-partitions.md
      - reference/data-format.md
      - reference/security.md
  - Results:
      - which-algorithm.md
      - results/mixed-fleet.md
      - results/personal-models.md
      - results/reproductions.md
      - results/speed.md
      - results/calibration.md
  - Development:
      - development/index.md
      - development/architecture.md
      - development/benchmarks.md
