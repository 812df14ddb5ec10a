"""The only code that knows how a framework trains."""
