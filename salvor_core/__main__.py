"""`python -m salvor_core` is the `salvor` command."""

from .cli import main

if __name__ == "__main__":
    main()
