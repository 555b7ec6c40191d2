# These run from .venv, so they are the versions that `make test` runs. `make lint` installs them.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^worker/.*\.pyi?$
        pass_filenames: false
      - id: lint-imports
        name: import contract
        entry: .venv/bin/lint-imports
        language: system
        files: ^worker/.*\.py$
        pass_filenames: false
