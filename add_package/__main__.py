import sys

from add_package.cli import main

sys.exit(main())
