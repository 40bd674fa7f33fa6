"""``python -m hepunfold``."""

from hepunfold.cli import main

if __name__ == "__main__":
    main()
