"""A method as objects: its task, IDs, attention, model and options, read from a table or from a stored `RunSpec`."""
