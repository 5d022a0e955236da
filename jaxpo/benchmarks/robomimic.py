"""Robomimic's simulated tasks (arXiv 2108.03298), as release 0.5 of its source sets them up.

The one row says where the demonstrations are and how to evaluate. `jaxpo train reguide` reads the file itself.
"""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from jaxpo.benchmarks.files import downloaded
from jaxpo.data import Row
from jaxpo.errors import did_you_mean, require


class Task(NamedTuple):
    """`horizons` are by who demonstrated: one proficient human (ph), or several of mixed skill (mh)."""

    environment: str
    horizons: dict[str, int]
    cameras: tuple[str, ...] = ("agentview", "robot0_eye_in_hand")
    pixels: int = 84
    robots: int = 1


TASKS = {
    "lift": Task("Lift", {"ph": 400, "mh": 500}),
    "can": Task("PickPlaceCan", {"ph": 400, "mh": 500}),
    "square": Task("NutAssemblySquare", {"ph": 400, "mh": 500}),
    "transport": Task(
        "TwoArmTransport",
        {"ph": 700, "mh": 1100},
        ("shouldercamera0", "robot0_eye_in_hand", "shouldercamera1", "robot1_eye_in_hand"),
        robots=2,
    ),
    "tool_hang": Task("ToolHang", {"ph": 700}, ("sideview", "robot0_eye_in_hand"), pixels=240),
}
_OF_A_ROBOT = ("eef_pos", "eef_quat", "gripper_qpos")
_HUB = "the Hugging Face data set amandlek/robomimic"


def demonstrations(
    split: Literal["all", "train", "valid"], *, task: str = "can", observations: str = "low_dim", dataset: str = "ph"
) -> Iterable[Row]:
    require(task in TASKS, f"Robomimic's tasks are {', '.join(TASKS)}, not {task!r}.{did_you_mean(task, TASKS)}")
    own = TASKS[task]
    require(observations in ("low_dim", "image"), f"observations must be low_dim or image, not {observations!r}.")
    require(dataset in own.horizons, f"dataset must be {' or '.join(own.horizons)} for {task}, not {dataset!r}.")
    keys = [f"robot{number}_{key}" for number in range(own.robots) for key in _OF_A_ROBOT]
    if observations == "low_dim":
        keys.append("object")
        how = f"Download v1.5/{task}/{dataset}/low_dim_v15.hdf5 from {_HUB}."
    else:
        keys += [f"{camera}_image" for camera in own.cameras]
        how = (
            f"Download v1.5/{task}/{dataset}/demo_v15.hdf5 from {_HUB}, and render it with robomimic's "
            "`dataset_states_to_obs.py --dataset demo_v15.hdf5 --output_name image_v15.hdf5 --done_mode 2 "
            f"--camera_names {' '.join(own.cameras)} --camera_height {own.pixels} --camera_width {own.pixels}`."
        )
    path = downloaded(f"robomimic/{task}/{dataset}/{observations}_v15.hdf5", how)
    row = {
        "demonstrations": str(path) if split == "all" else f"{path}@{split}",
        "environment": own.environment,
        "observation_keys": tuple(keys),
        "horizon": own.horizons[dataset],
    }
    return [row]


SETS: dict[str, Callable[..., Iterable[Row]]] = {"robomimic": demonstrations}
