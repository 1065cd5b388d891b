import sys

from vidprep.cli import main

sys.exit(main())
