"""ReGuide's parts against cases with known answers, and whole runs on small environments."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxpo
from jaxpo import InputError, codec
from jaxpo.cli import main
from jaxpo.commands import train
from jaxpo.context.pretrained import Precedent
from jaxpo.control import learning
from jaxpo.control.rollouts import Rollouts
from jaxpo.control.stored import Interface, Policy
from jaxpo.control.trajectories import Scale, Trajectories, joined
from jaxpo.devices.mesh import make_mesh
from jaxpo.methods import Guidance
from jaxpo.methods.papers.reguide import dynamics, phases, steering
from jaxpo.models.diffusion import Observations, PolicyNetwork, PolicyShape
from jaxpo.runs import checkpoint
from tests import cluster, helpers, robots

integration = pytest.mark.integration


@pytest.fixture(autouse=True)
def at_the_root(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])


def around_a_square(rng, count=12, side=15):
    """Episodes along three sides, so that each side is a phase."""
    corners, times = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * 10.0, np.arange(3 * side + 1) / side
    path = np.stack([np.interp(times, range(4), corners[:, axis]) for axis in range(2)], axis=1)
    episodes = (Trajectories.of_one(path + rng.normal(0, 0.3, 2), path[1:], True) for _ in range(count))
    return joined(*episodes)


@pytest.mark.parametrize("seed", range(3))
def test_phases_are_found_in_the_order_of_time(seed):
    episodes = around_a_square(rng := np.random.default_rng(seed))
    found = phases.discover(episodes.observations, episodes, 3, rng)
    assert (found == np.minimum(episodes.time // 15, 2)).mean() > 0.9


def test_states_that_are_all_alike_make_one_phase():
    episodes, rng = Trajectories.of_one(np.ones((3, 2)), np.ones((2, 2)), True), np.random.default_rng(0)
    found = phases.discover(episodes.observations, episodes, 4, rng)
    summary = phases.summarise(episodes.observations, found, episodes.episode, 50, Guidance(), rng)
    assert found.tolist() == [0, 0, 0] and np.isfinite([summary.low, summary.high]).all()


@pytest.mark.parametrize("gate", ["both", "lower", "upper", "none"])
def test_the_band_is_percentiles_of_distances_to_other_episodes(gate):
    episodes = around_a_square(rng := np.random.default_rng(0), count=3)
    phase, states, settings = np.minimum(episodes.time // 15, 2), episodes.observations, Guidance(gate=gate)
    found = phases.summarise(states, phase, episodes.episode, 50, settings, rng)
    distances = [
        jaxpo.control.soft_distance(states[i], states[(phase == 1) & (episodes.episode != episodes.episode[i])], 0.1)
        for i in np.flatnonzero(phase == 1)
    ]
    low, high = np.percentile(distances, [settings.band_low, settings.band_high])
    expected = {"both": (low, high), "lower": (low, np.inf), "upper": (-np.inf, high), "none": (-np.inf, np.inf)}
    np.testing.assert_allclose((found.low[1], found.high[1]), expected[gate], atol=1e-4)
    assert found.near[1] == pytest.approx(np.percentile(distances, 70), abs=1e-4)
    assert sorted(found.targets[1, :45].tolist()) == sorted(states[phase == 1].tolist())


def test_a_phase_advances_after_two_chunks_in_a_row():
    phase, streak, seen = np.zeros(1, int), np.zeros(1, int), []
    for is_nearer in (True, False, True, True, True, True):
        phase, streak = steering.advanced(phase, streak, np.array([is_nearer]))
        seen.append(int(phase[0]))
    assert seen == [0, 0, 0, 1, 1, 2]


def steered_between(here, following, near, notes=(0, 1, 0, 0)):
    """A chunk's notes and actions, where any chunk leads to these squared distances from two phases' one target."""
    network = PolicyNetwork(PolicyShape(4, 2, 2, 4, 8, 1), "float32", make_mesh({}))
    scales = (Scale(np.zeros(size, np.float32), np.ones(size, np.float32)) for size in (4, 2))
    still = jax.tree.map(lambda like: np.zeros(like.shape, np.float32), network.abstract_params())
    policy = Policy(network, Interface(network.shape, *scales, ()), still, execute=4, denoising_steps=4)
    weights = dynamics.DynamicsNetwork.beside(policy).abstract_params()
    weights = jax.tree.map(lambda like: np.full(like.shape, 1e-2, np.float32), weights)  # it hardly moves
    model = dynamics.Dynamics(jaxpo.Learner(weights, None), np.zeros(64, np.float32), np.ones((), np.float32))
    targets = np.zeros((2, 1, 64), np.float32)
    targets[:, 0, 0] = np.sqrt([here, following])
    bands = np.float32([[1, 1], [20, 20]])
    found = phases.Phases(targets, *bands, None if near is None else np.float32([8, near]))
    actor = steering.guided(policy, model, found, Guidance(strength=1e3, guided_steps=2), jax.random.key(0))
    actions, notes = actor.act(
        Observations(np.zeros((1, 2, 4), np.float32)), np.zeros((1, 2), np.uint32), np.int32([notes])
    )
    return notes[0].tolist(), actions


def test_guidance_is_off_while_the_next_phase_is_near_and_an_episode_advances_only_then():
    (near, unguided), (far, guided) = steered_between(9, 4, near=5), steered_between(9, 4, near=3)
    assert (near, far) == ([1, 0, 0, 0], [0, 0, 1, 0]) and (guided != unguided).any()
    np.testing.assert_array_equal(unguided, steered_between(25, 25, near=3)[1])  # which is outside the band
    assert steered_between(2, 4, near=5)[0] == [0, 0, 0, 0]  # near, but not yet the nearer
    assert [steered_between(9, 4, near, notes=(1, 0, 0, 0))[0][2] for near in (5, 3)] == [0, 1]  # in the last phase


def test_recovered_is_the_share_of_guided_chunks_that_leave_the_state_near_its_phase():
    cases = [(7, 1), (9, 1), (7, 0)]
    assert [steered_between(here, 25, 3, (0, 0, guided, 0))[0][3] for here, guided in cases] == [1, 0, 0]
    episode = Trajectories.of_one(np.zeros((8, 1)), np.zeros((7, 1)), False)
    notes = np.repeat([[0, 0, 1, 0], [0, 0, 0, 1], [0, 0, 1, 0], [0, 0, 1, 0]], 2, axis=0)
    found = steering.summarise(Rollouts(episode, notes, None), phases.Phases(*np.zeros(4)), execute=2)
    assert found == {"guided": 0.75, "recovered": 1 / 3}


def test_the_phases_in_a_checkpoint_of_the_first_release_guide_as_they_did():
    stored = {"type": "record", "class": "jaxpo:Phases", "fields": {"targets": 0, "low": 1, "high": 2}}
    assert codec.decode(stored, None).near is None and steered_between(9, 4, near=None)[0] == [1, 0, 1, 0]


def stages_of(**options):
    method, inputs, training, *_ = train.request("reguide", {"data": "reach", "out": "", **options})
    assert training.steps == sum(stage.steps for stage in method.plan(inputs, training))
    return " ".join(stage.name for stage in method.plan(inputs, training))


def test_rounds_repeat_and_chain():
    guided = "explore dynamics phases collect"
    assert stages_of(rounds="fs,ft,guide") == f"clone {guided} fs {guided} ft explore dynamics guide"
    assert stages_of(rounds="fs", guidance="none", model="runs/earlier") == "collect fs"
    assert stages_of(rounds="none") == "clone"


def whole_batch(predicted_noise, noise):
    return ((predicted_noise - noise) ** 2).mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": "guide,ft"}, "guide can only be the last"),
        ({"rounds": "none,ft"}, "no other round"),
        ({"rounds": "guide", "guidance": "none"}, "needs a --guidance"),
        ({"rounds": "fs", "ft_share": 0.5}, "--ft-share has no use with these stages"),
        ({"rounds": "none", "strength": 2}, "--strength has no use"),
        ({"guidance": "none", "dynamics_steps": 3}, "--dynamics-steps has no use"),
        ({"guidance": "lpb", "gate": "upper"}, "--gate has no use with --guidance lpb"),
        ({"gate": "lower", "band_high": 70}, "--band-high has no use with --gate lower"),
        ({"keep": 500}, "--keep 500 is above the 128 episodes"),
        ({"warmup_steps": 2}, "--warmup-steps 2 would fill the stage clone"),
        ({"model": "earlier", "rounds": "none", "clone_steps": None}, "--batch-size has no use"),
        ({"near_percentile": 101}, "--near-percentile must be from 0 to 100"),
        ({"guidance": "lpb", "near_percentile": 50}, "--near-percentile has no use with --guidance lpb"),
        ({"band_low": 95}, "--band-low < --band-high"),
        ({"guided_steps": 5}, "--guided-steps 5 is above --denoising-steps"),
        ({"rounds": "none", "steps": 3}, r"--steps is 3, but the stages take 2 in all \(clone 2\)"),
        ({"execute": 17}, "--execute 17 is above the 16 actions"),
        ({"model": "smal", "clone_steps": None}, "is no diffusion policy.*Did you mean 'small'"),
        ({"observation_keys": "hand"}, "--observation-keys is for a file"),
        ({"eval_episodes": 0, "eval_every": 2}, "--eval-every needs --eval-episodes"),
        ({"lora_rank": 2}, "has no option --lora-rank"),
        ({"loss": "grpo"}, "Unknown loss 'grpo'. Give one of denoising"),
        ({"loss": jaxpo.losses.sft}, "asks for 'logp'.*predicted_noise"),
        ({"loss": whole_batch}, "must not reduce over chunks"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        robots.train(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_language_method_cannot_wrap_it(tmp_path):
    with pytest.raises(InputError, match="--base cannot be reguide"):
        jaxpo.train("pipo", base="reguide", model="tiny", data="sums", out=tmp_path)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Its steps: clone 1-2, explore 3-4, dynamics 5-6, phases 7, collect 8-9, ft 10-11, and likewise fs to 20."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(Path(__file__).parents[2])
        return robots.train(tmp_path_factory.mktemp("reguide") / "run", rounds="ft,fs", **robots.ROUND)


@integration
def test_a_run_goes_through_its_stages_and_reports_them(unbroken):
    assert list(unbroken.curve("loss")) == [1, 2, 10, 11, 19, 20] and min(unbroken.curve("grad_norm").values()) > 0
    assert list(unbroken.curve("eval/reward")) == [0, 2, 11, 20] and list(unbroken.curve("phases")) == [7, 16]
    kept, counts = robots.slots(unbroken)["kept"], unbroken.curve("kept")
    assert kept.success.all() and len(kept) == counts[9] + counts[18] and 0 < counts[9] <= 4
    by_episode = json.loads((unbroken.path / "row_rewards.json").read_text())["eval"][""]
    assert len(by_episode) == 4 and np.mean(by_episode) == unbroken.curve("eval/reward")[20]
    page = unbroken.report.read_text()
    assert "4 demonstrations of reach" in page and "<td>19 to 20</td>" in page
    assert all(
        title in page for title in ("Round 2: collected episodes, step 17", "demonstrations&#39; phases, step 7")
    )


@pytest.mark.parametrize(
    "stops", [pytest.param((5, 8, 10), marks=integration), pytest.param(range(20), marks=pytest.mark.slow)], ids=str
)
def test_it_resumes_inside_any_stage(tmp_path, unbroken, stops, monkeypatch):
    monkeypatch.setattr("jaxpo.runs.run.write_report", lambda path, reader, is_brief: None)
    for steps in (*stops, None):
        resumed = robots.train(tmp_path / "run", rounds="ft,fs", steps=steps, **robots.ROUND)
    robots.assert_same_run(resumed, unbroken)


@integration
def test_a_round_with_no_success_says_so_and_keeps_the_policy(tmp_path, caplog):
    options = {"rounds": "fs,ft", "guidance": "none", "explore_steps": None, "dynamics_steps": None, "env.line": 9}
    run = robots.train(tmp_path / "run", **robots.ROUND | options, save_every=2, keep_checkpoints=9)
    assert ["no rollout succeeded, so the policy stays" in text for text in caplog.messages] == [True, True]
    jax.tree.map(np.testing.assert_array_equal, robots.slots(run, 2)["average"], robots.slots(run, 10)["average"])
    assert list(run.curve("loss")) == [1, 2] and "no rollout succeeded" in run.report.read_text()


@integration
def test_a_run_carries_on_from_another_with_its_rollouts_and_mixes_batches_by_share(tmp_path, unbroken, monkeypatch):
    batches, original = [], learning.update
    monkeypatch.setattr(learning, "update", lambda *given: batches.append(given[2]) or original(*given))
    options = {
        "model": unbroken,
        "clone_steps": None,
        "guidance": "none",
        "explore_steps": None,
        "dynamics_steps": None,
    }
    run = robots.train(tmp_path / "run", **robots.ROUND | options, demonstrations=None, denoising_steps=None)
    record = json.loads((run.path / "config.json").read_text())
    assert (record["rows"]["train"], record["sampler"]["denoising_steps"]) == (4, 4)
    assert run.curve("eval/reward")[0] == unbroken.curve("eval/reward")[20]
    earlier, kept = robots.slots(unbroken)["kept"], robots.slots(run)["kept"]
    assert kept.take(range(len(earlier))).digest == earlier.digest
    assert len(np.unique(kept.observations[kept.time == 0], axis=0)) == len(kept)
    new = jaxpo.control.load_policy(run).interface.seen(kept.observations[len(earlier.actions) :])
    is_new = (batches[0]["observations"][:, -1, None] == new).all(-1).any(-1)
    assert is_new.reshape(3, 8).sum(1).tolist() == [6, 6, 6]
    with pytest.raises(InputError, match="has --chunk 16, not 8"):
        robots.train(tmp_path / "other", **robots.ROUND | options, chunk=8)


@integration
def test_other_commands_take_the_run_or_say_why_not(tmp_path, unbroken, capsys):
    assert main(["eval", str(unbroken.path), "--episodes", "4", "--mesh", "data=1", "--env", robots.ROUND["env"]]) == 0
    assert json.loads(capsys.readouterr().out)["reward"] == unbroken.curve("eval/reward")[20]
    assert jaxpo.evaluate(unbroken, episodes=3, mesh="data=1", **{"env.line": 9})["reward"] == 0
    policy = jaxpo.control.load_policy(unbroken)
    assert policy(np.zeros((4, 2, 4)), jax.random.key(0)).shape == (4, 8, 2)
    with pytest.raises(InputError, match=r"\(N, 2, 4\), not \(4, 4\)"):
        policy(np.zeros((4, 4)), jax.random.key(0))
    with pytest.raises(InputError, match="load_policy"):
        jaxpo.export(unbroken, out=tmp_path / "exported")
    with pytest.raises(InputError, match="holds a diffusion policy, not a language model"):
        jaxpo.train("sft", model=unbroken, data="sums", out=tmp_path / "run")


def scaled(predicted_noise, noise, signal, *, scale=1.0):
    return scale * (predicted_noise - noise) ** 2, {"signal": signal}


@integration
def test_the_mesh_and_micro_batches_change_nothing_and_a_loss_of_ones_own_counts(tmp_path):
    options = {"rounds": "none", "optimizer": "sgd", "lr": 0.05, "batch_size": 10, "max_grad_norm": 0}
    options |= {"eval_episodes": 0, "save_every": 1}
    plain = robots.train(tmp_path / "plain", **options)
    halved = {"loss": functools.partial(scaled, scale=2.0), "lr": 0.025}
    split = robots.train(tmp_path / "split", mesh="data=2,fsdp=2,tensor=2", micro_batch_size=1, **options | halved)
    helpers.assert_close(robots.slots(split)["average"], robots.slots(plain)["average"])
    assert split.curve("loss")[2] == pytest.approx(2 * plain.curve("loss")[2], rel=1e-4) and split.curve("signal")


@integration
def test_the_average_follows_the_weights_with_a_warm_up(tmp_path):
    options = {"rounds": "none", "updates_per_step": 1, "clone_steps": 3, "ema": 0.5, "eval_episodes": 0}
    run = robots.train(tmp_path / "run", **options, save_every=1, keep_checkpoints=3)
    like = jaxpo.control.load_policy(run).network.abstract_params()
    first, second, third = (checkpoint.restore_params(run.path, step, like) for step in (1, 2, 3))
    decay = 1 - 2**-0.75
    expected = jax.tree.map(lambda a, b, c: (decay * a + (1 - decay) * b + c) / 2, first, second, third)
    helpers.assert_close(robots.slots(run)["average"], expected, atol=1e-6)


@integration
@pytest.mark.computes
def test_a_trained_policy_recovers_two_modes(tmp_path):
    modes = np.repeat([-0.6, 0.5], [3, 7])
    episodes = [{"obs/hand": np.zeros((1, 3)), "actions": np.full((1, 2), mode)} for mode in modes]
    options = {"data": robots.write_file(tmp_path / "d.hdf5", episodes), "env": robots.Still, "demonstrations": None}
    options |= {"chunk": 1, "execute": 1, "updates_per_step": 100, "clone_steps": 8, "batch_size": 128, "lr": 3e-3}
    run = robots.train(tmp_path / "run", rounds="none", eval_episodes=0, denoising_steps=100, **options)
    actions = jaxpo.control.load_policy(run)(np.zeros((1000, 2, 3)), jax.random.key(0))[:, 0]
    left, right = ((np.abs(actions - mode).max(1) < 0.1).mean() for mode in (-0.6, 0.5))
    assert left + right > 0.95 and right == pytest.approx(0.7, abs=0.07)


@pytest.mark.slow
def test_guidance_lowers_the_distance_that_a_learnt_model_predicts_and_only_inside_the_band(tmp_path):
    options = {
        "data": "reach",
        "model": "tiny",
        "rounds": "guide",
        "clone_steps": 10,
        "mesh": "data=1",
        "out": tmp_path,
    }
    run = jaxpo.train("reguide", **options, test_episodes=0, quiet=True)
    assert run.curve("eval/reward")[10] > 0.2 and run.curve("dynamics/loss")[22] < 0.1 and run.curve("eval/guided")[23]
    method, inputs, training, *_ = train.request("reguide", options)
    ctx, state = method.context(inputs, training, Precedent(), True), robots.slots(run)
    policy, model, key = ctx.policy(state["average"]), state["dynamics"], jax.random.key(0)
    starts = Observations(np.array([[ctx.setup.world.reset(0, seed).numbers] * 2 for seed in range(100, 356)]))
    ids, network = np.arange(512, dtype=np.uint32).reshape(-1, 2), dynamics.DynamicsNetwork.beside(policy)
    latent = (policy.network.bind(policy.params).encode(policy.placed(starts)[0]) - model.centre) / model.unit

    def sampled(strength):
        actor = steering.guided(policy, model, state["phases"], Guidance(strength=strength), key)
        actions, notes = actor.act(starts, ids, np.zeros((256, 4), np.int32))
        predicted = network.predict(model.learner.params, latent, actions)
        return actions, jaxpo.control.soft_distance(predicted, state["phases"].targets[0], 0.1), notes[:, 2] > 0

    (plain, before, _), (steered, after, fired) = sampled(0.0), sampled(1.0)
    np.testing.assert_allclose(plain, policy.act(starts, key, ids), atol=1e-4)
    np.testing.assert_array_equal(steered[~fired], plain[~fired])
    assert 20 < fired.sum() < 236 and (after < before)[fired].mean() > 0.9
    assert (sampled(-1.0)[1] > before)[fired].mean() > 0.9
    # The default step is long enough to overshoot now and then.
    assert max(sampled(Guidance.strength)[1][fired].mean(), after[fired].mean()) < before[fired].mean()


@pytest.mark.slow
def test_it_survives_kills(tmp_path):
    options = robots.SMALL | robots.ROUND | {"save_every": 1, "eval_every": 5}
    robots.assert_same_run(*helpers.killed_and_unbroken(tmp_path, "reguide", options, kills=5, seed=0))


@pytest.mark.slow
def test_two_hosts_train_as_one_does(tmp_path):
    options = robots.SMALL | robots.ROUND | {"optimizer": "sgd", "lr": 0.01, "eval_every": 5}
    shared = {name: value for name, value in options.items() if name not in ("mesh", "quiet")}
    for steps in (5, 11):
        output = cluster.train(tmp_path, "reguide", shared | {"out": tmp_path / "two", "steps": steps})
    one, two = robots.train(tmp_path / "one", **options), jaxpo.Run(tmp_path / "two")
    assert "on 2 hosts" in output[0] and 11 in two.curve("loss")
    helpers.assert_close(helpers.untimed(two), helpers.untimed(one), atol=1e-3, rtol=1e-2)
    helpers.assert_close(robots.slots(two)["average"], robots.slots(one)["average"], atol=1e-3)


@integration
def test_a_sweep_gives_each_seed_its_own_base_policy(tmp_path):
    shared = {k: v for k, v in robots.SMALL.items() if k not in ("clone_steps", "updates_per_step", "batch_size")}
    start = {"method": "reguide", "seed": "each", "rounds": "none", "clone_steps": 1, "eval_episodes": 0}
    start |= {"test_episodes": 0, "updates_per_step": 3, "batch_size": 8}
    arms = {"base": {"rounds": "none"}, "tuned": {"guidance": "none", "collect_steps": 1, "ft_steps": 1}}
    arms["tuned"] |= {"updates_per_step": 3, "batch_size": 8}
    spec = {"method": "reguide", "seeds": [3, 4], "warm_start": start, "arms": arms}
    spec["args"] = shared | {"env": robots.ROUND["env"], "horizon": 60}
    results = jaxpo.sweep(spec, out=tmp_path, quiet=True)
    assert not results.failed and results.arms.seeds.tolist() == [2, 2]
    starts = {str(path): json.loads((path / "config.json").read_text()) for path in tmp_path.glob("warm_starts/*")}
    runs = [json.loads(path.read_text())["arguments"] for path in tmp_path.glob("runs/*/config.json")]
    assert len(starts) == 2 and [starts[run["model"]]["arguments"]["seed"] == run["seed"] for run in runs] == [True] * 4


@integration
def test_no_simulator_is_imported_until_it_is_named():
    code = "import sys, jaxpo.commands.train, jaxpo.commands.evaluate; "
    code += "print({'gymnasium', 'h5py', 'mujoco', 'metaworld'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
