import sys

from foredraft.cli.main import main

sys.exit(main())
