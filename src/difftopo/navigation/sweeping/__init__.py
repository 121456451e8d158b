"""Features over parameter grids."""
