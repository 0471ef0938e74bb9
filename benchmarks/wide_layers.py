"""`add-package bench wide-layers`, against the running cluster. It takes the same options."""

import sys

from add_package.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "wide-layers", *sys.argv[1:]]))
