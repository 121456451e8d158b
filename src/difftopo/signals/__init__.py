"""From measured series to states."""

from difftopo.signals.embedding import delay_embedding

__all__ = ["delay_embedding"]
