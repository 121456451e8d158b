"""Pictures. Each function draws on `ax`, or on a new figure, and returns the axes."""

from difftopo.plot.diagrams import barcode, diagram

__all__ = ["barcode", "diagram"]
