import sys

from jaxpo.cli import main

sys.exit(main())
