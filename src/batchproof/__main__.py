import sys

from batchproof.cli import main

if __name__ == "__main__":
    sys.exit(main())
