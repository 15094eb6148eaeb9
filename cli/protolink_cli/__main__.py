import sys

from protolink_cli.main import main

sys.exit(main())
