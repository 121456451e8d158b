"""A suite is a module whose `rows()` yields `Row`s; the runner finds it by its file name."""
