"""`python -m opkiln` is the `opkiln` command."""

import sys

from opkiln.cli import main

if __name__ == "__main__":
    sys.exit(main())
