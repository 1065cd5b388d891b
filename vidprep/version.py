"""The version of vidprep. It has its own module so that any package can import it."""

__version__ = "0.3.0"
