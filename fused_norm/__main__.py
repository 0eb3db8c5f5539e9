import sys

from fused_norm.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
