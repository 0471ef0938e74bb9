"""`add-package bench denoiser`, against the running cluster. It takes the same options."""

import sys

from add_package.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "denoiser", *sys.argv[1:]]))
