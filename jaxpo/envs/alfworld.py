"""ALFWorld's text games, through its own package. A state is the commands so far, which are replayed."""

import collections
import contextlib
import hashlib
import importlib.metadata
import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from jaxpo.codec import stored_by_name
from jaxpo.data import rows
from jaxpo.data.sources import Row
from jaxpo.devices import platform
from jaxpo.envs.answers import tagged
from jaxpo.errors import missing_extra, require, require_at_least
from jaxpo.rollout.environment import Environment, Feedback

_HOW = "Answer with one command at a time."
_REMEMBERED_SCENES = 50_000

Commands = tuple[str, ...]


@stored_by_name
class Scene(NamedTuple):
    text: str
    admissible: Commands
    won: bool = False


@stored_by_name
class Game(NamedTuple):
    file: str
    plan: Commands  # the expert's, from the start
    scene: Scene
    done: Commands = ()  # without those that the game did not take, which change nothing


def alfworld(*, commands: bool = True, open_games: int = 128, turns: int = 50) -> Environment:
    """Do a household task in ALFWorld. Winning earns 1.

    Args:
        commands: List the commands that are possible after each observation.
        open_games: The most games to keep running. With fewer than a step's episodes, each turn replays some.
    """
    require_at_least(1, **{"env.open_games": open_games})
    engines = _Engines(open_games)

    def shown(scene: Scene) -> str:
        return f"{scene.text}\nCommands: {', '.join(scene.admissible)}" if commands else scene.text

    def reset(row: Row) -> tuple[Game, str]:
        file = str(rows.column(row, "game", "--env alfworld"))
        require(Path(file).is_file(), f"there is no game file {file}.")
        text, admissible, plan = _opening(file, engines)
        game = Game(file, tuple(plan), Scene(text, tuple(admissible)))
        return game, f"{_HOW}\n{shown(game.scene)}"

    def step(game: Game, action: str) -> tuple[Game, Feedback]:
        command = " ".join((tagged(action, "action")[1] or action.strip().partition("\n")[0]).lower().split())
        if (command := command.removesuffix(".")) not in game.scene.admissible:
            return game, Feedback("Nothing happens.", valid=False)
        scene = engines.scene(game.file, (*game.done, command))
        feedback = Feedback(shown(scene), float(scene.won), done=scene.won)
        return game._replace(scene=scene, done=(*game.done, command)), feedback

    def expert(game: Game) -> str:
        require(game.done == game.plan[: len(game.done)] != game.plan, f"the planner has no way to win {game.file}.")
        return game.plan[len(game.done)]

    return Environment(reset, step, turns, expert, version=engines.version)


def _opening(file: str, engines: "_Engines") -> list[Any]:
    """Starting a game takes over a second, and every row needs its opening before training, so they are kept."""
    digest = hashlib.sha256(Path(file).read_bytes() + engines.version.encode()).hexdigest()
    kept = platform.cache_folder() / "alfworld" / f"{digest[:32]}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(kept.read_text())
    opening = engines.opening(file)
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=kept.parent, delete=False) as partial:
            json.dump(opening, partial)
        Path(partial.name).replace(kept)
    return opening


class _Engines:
    """Running games, each where its last command left it. They cannot be copied, and a restart takes a second."""

    def __init__(self, most: int) -> None:
        try:
            import textworld
            from alfworld.agents.environment.alfred_tw_env import AlfredDemangler
        except ImportError as error:
            raise missing_extra("--env alfworld", "alfworld") from error
        self._textworld, self._demangler, self._most = textworld, AlfredDemangler, most
        self.version = " ".join(map(importlib.metadata.version, ("alfworld", "textworld")))
        self._running = list[tuple[str, Commands, Any]]()  # the least recently used first
        self._scenes = collections.OrderedDict[tuple[str, Commands], Scene]()

    def opening(self, file: str) -> list[Any]:
        engine, state = self._restarted(file, reuse=True, with_plan=True)
        self._running.append((file, (), engine))
        # The first paragraph is a banner.
        return [state.feedback.partition("\n\n")[2], state.admissible_commands, state.policy_commands]

    def scene(self, file: str, done: Commands) -> Scene:
        if (file, done) in self._scenes:
            return self._scenes[file, done]
        on_the_way = [one for one in self._running if one[0] == file and one[1] == done[: len(one[1])] != done]
        if nearest := max(on_the_way, key=lambda one: len(one[1]), default=None):
            self._running.remove(nearest)  # for now, so that a step that fails midway leaves no engine astray
        _, reached, engine = nearest or (file, (), self._restarted(file, len(self._running) >= self._most)[0])
        for command in done[len(reached) :]:
            state = engine.step(command)[0]
        self._running.append((file, done, engine))
        scene = self._scenes[file, done] = Scene(state.feedback, tuple(state.admissible_commands), bool(state.won))
        if len(self._scenes) > _REMEMBERED_SCENES:
            self._scenes.popitem(last=False)
        return scene

    def _restarted(self, file: str, reuse: bool, with_plan: bool = False) -> tuple[Any, Any]:
        """Engines are reused because each loads a copy of the planner's library, which is never unloaded."""
        arguments = sys.argv  # the planner replaces them
        try:
            if reuse and self._running:
                loaded, _, engine = self._running.pop(0)
                if loaded != file:
                    engine.load(file)
            else:
                asked = self._textworld.EnvInfos(won=True, admissible_commands=True)
                engine = self._textworld.start(file, asked, wrappers=[self._demangler(shuffle=False)])
            engine.request_infos.policy_commands = with_plan
            state = engine.reset()
            engine.request_infos.policy_commands = False
            return engine, state
        finally:
            sys.argv = arguments
