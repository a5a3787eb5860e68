site_name: halfwise
site_description: Mixed precision for PyTorch
site_dir: build/site
use_directory_urls: false # The pages then open from disk too, though without search.
hooks: [scripts/site_hooks.py]
watch: [README.md, CHANGELOG.md, examples]

# A broken link or anchor, or a page that `nav` leaves out, fails the build.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # A reader's browser asks no other host for anything.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Use dark colours}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Use light colours}
extra_css: [site.css]

plugins:
  - search:
      # Splitting at dots and brackets finds `prepare` in `hw.prepare(model)`.
      separator: '[\s\-.,:=()\[\]"/]+'

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # GitHub's spelling of anchors, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Overview: index.md
  - Getting started:
      - comparing.md
      - settings.md
      - migrating.md
      - troubleshooting.md
      - Examples: examples.md
  - Training:
      - training.md
      - policy.md
      - eight-bits.md
      - fine-tuning.md
      - language-losses.md
      - integrations.md
      - compile.md
      - cuda-graphs.md
      - distributed.md
      - reductions.md
  - Serving:
      - serving.md
      - conversion.md
      - conversion-types.md
  - Finding errors:
      - audit.md
      - reports.md
      - tuning.md
      - testing.md
  - Reference:
      - api.md
      - cli.md
      - ops.md
      - accuracy.md
      - limits.md
  - Speed:
      - benchmarks.md
      - kernels.md
      - gpu.md
  - The project:
      - changelog.md
      - contributing.md
