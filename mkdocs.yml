site_name: Edgeward
site_description: Deploys models and FPGA overlays to a fleet of AMD edge devices, and proves them there.

theme:
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format

nav:
  - index.md
  - Tutorial: tutorial.md
  - Guides:
      - guides/cameras.md
      - guides/capacity.md
      - guides/releases.md
      - guides/models.md
      - guides/boards.md
      - guides/devices.md
      - guides/controller.md
      - guides/security.md
      - guides/monitoring.md
      - guides/bench.md
      - guides/testing.md
  - Concepts:
      - concepts/overview.md
      - concepts/proofs.md
      - concepts/rollouts.md
      - concepts/counting.md
  - Reference:
      - reference/commands.md
      - reference/sdk.md
      - reference/http-api.md
      - reference/bundle-toml.md
      - reference/hardware.md
      - reference/results.md
      - reference/simulator.md
      - reference/limits.md
      - reference/protocol.md
  - troubleshooting.md
  - performance.md
  - architecture.md
