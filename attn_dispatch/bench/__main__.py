"""`python -m attn_dispatch.bench` is `attn-dispatch bench`."""

import sys

from attn_dispatch.cli import main

if __name__ == "__main__":
    main(["bench", *sys.argv[1:]])
