"""From a data set to tasks, and from tasks to tables of row numbers."""
