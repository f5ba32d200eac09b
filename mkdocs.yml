# The manual's site, which Zensical builds.
site_name: tensorgen
site_description: Feed training loops straight from HDF5 files
# So that the built site also opens from a folder.
use_directory_urls: false

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight]

extra_css: [site.css]

markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: {permalink: true}

nav:
  - Start:
      - Overview: index.md
      - install.md
      - Tutorial: tutorial.md
      - benchmark.md
      - upgrading.md
  - How to:
      - Describe your data:
          - Move from an h5py Dataset: how-to/h5py-dataset.md
          - Inputs and samples: how-to/inputs.md
          - Labels from a CSV file: how-to/labels.md
          - Time series and episodes: how-to/time-series.md
          - how-to/patches.md
          - Padding and graphs: how-to/variable-length.md
          - how-to/datasets.md
          - how-to/ml4h.md
      - Prepare it:
          - how-to/normalisation.md
          - how-to/augmentation.md
          - how-to/splits.md
          - Class imbalance: how-to/imbalance.md
          - how-to/bad-data.md
      - Train:
          - Keras: how-to/keras.md
          - PyTorch, JAX and tf.data: how-to/pytorch.md
          - Multi-GPU, Lightning and Hugging Face: how-to/multi-gpu.md
          - Checkpoints: how-to/checkpoints.md
          - how-to/deployment.md
          - how-to/testing.md
      - Go faster and further:
          - Prefetch, caching and profiling: how-to/speed.md
          - S3 and other object stores: how-to/s3.md
          - how-to/other-machines.md
  - Reference:
      - reference/loader.md
      - reference/field.md
      - reference/samples.md
      - reference/keras.md
      - reference/ops.md
      - reference/devices.md
      - reference/errors.md
      - reference/testing.md
      - reference/commands.md
  - In detail:
      - details/promises.md
      - details/loader.md
      - details/fields.md
      - details/samples.md
      - details/tables.md
      - details/conventions.md
      - details/reading.md
      - details/keras.md
      - details/devices.md
      - details/training.md
      - details/commands.md
      - details/object-stores.md
      - details/serving.md
      - details/dask.md
      - details/scaling.md
  - Internals:
      - internals/architecture.md
      - internals/protocol.md
