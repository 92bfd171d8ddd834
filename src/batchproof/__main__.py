import sys

from batchproof.commands import main

if __name__ == "__main__":
    sys.exit(main())
