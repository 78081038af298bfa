"""The systems to be controlled."""

from robustune.plants.plant import Plant

__all__ = ["Plant"]
