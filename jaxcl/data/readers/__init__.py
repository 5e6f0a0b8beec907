"""A reader for each layout of files. `layouts` tells which one a path has."""
