"""`python -m mmreplay_cli`."""

from .main import main

main()
