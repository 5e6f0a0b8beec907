"""The built-in parts. They use only the public names of jaxcl, as yours do."""
