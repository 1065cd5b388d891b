"""Read folders and archives in place, as one stream of named files."""
