site_name: sb3-ext
use_directory_urls: false
theme:
  name: material
  # So that reading the site asks no other server for anything.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [site.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}
# It adds the first page, the changelog and the reference.
hooks: [scripts/site_pages.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: sphinx
            docstring_options: {warnings: false}
            extensions: [scripts/site_pages.py:InheritArguments]
            filters: ["!^_", "^__init__$", "!^(logger|device|squash_output|init_weights|is_vectorized_observation|.*_vector)$"]
            inherited_members: true
            merge_init_into_class: true
            # Two of the public schedules are SB3's own, and so are many inherited methods.
            preload_modules: [stable_baselines3]
            separate_signature: true
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Algorithms:
      - hmbsac.md
      - hmbsac-method.md
      - mpc.md
      - logs.md
      - plants.md
      - limits.md
      - imitation.md
      - bc.md
      - dac.md
      - gail.md
      - options.md
      - feudal.md
      - metricrl.md
      - rainbow.md
      - pnn.md
      - unreal.md
      - residual-sac.md
  - For SB3's own algorithms:
      - parallel.md
      - exploration.md
      - robotics.md
      - underwater.md
  - Running:
      - continued-training.md
      - hyperparameters.md
      - environments.md
      - demonstrations.md
      - sweeps.md
      - export.md
  - The project:
      - results.md
      - changelog.md
      - contributing.md
