"""Filtrations: compiled code chooses the critical cells, and torch differentiates their values."""
