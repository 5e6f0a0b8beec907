"""The data sets that have a name, in the forms in which they are published."""
