"""The systems to be controlled."""

from robustune.plants.boxes import black_box
from robustune.plants.environments import from_gymnasium
from robustune.plants.events import Event
from robustune.plants.mjx import from_mujoco
from robustune.plants.plant import Plant

__all__ = ["Event", "Plant", "black_box", "from_gymnasium", "from_mujoco"]
