import sys

from tunebook.cli import program

sys.exit(program())
