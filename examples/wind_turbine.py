"""One output feedback gain for a wind turbine at three wind speeds.

    python examples/wind_turbine.py FOLDER

The models are WEC1, WEC2 and WEC3 of COMPleib, by F. Leibfritz and W. Lipinski, which may not be
redistributed here. FOLDER holds them as WEC1.json and so on, each with A, B and C as nested lists.
"""

import json
import sys
from pathlib import Path

import numpy as np

import robustune as rt


def design(folder):
    models = [json.loads((Path(folder) / f"WEC{i}.json").read_text()) for i in (1, 2, 3)]
    plants = [rt.Plant.linear(model["A"], model["B"], model["C"], dt=0) for model in models]
    problem = rt.Problem(
        plants=plants,
        policy=rt.policies.Linear(np.zeros((plants[0].nu, len(models[0]["C"])))),
        cost=rt.costs.Quadratic(Q=1, R=1),
        starts=np.eye(plants[0].nx),
    )
    return plants, rt.tune(problem)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    plants, result = design(sys.argv[1])
    print(result)
    for plant in plants:
        print(rt.margins(plant, result.policy))
